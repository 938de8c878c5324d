"""Classify a diagnosis CodeableConcept by its codes, its malformed codes and its names."""

import re
from collections.abc import Iterator

from fhir_mapping.clinical.episodes import ONSET_DKA
from fhir_mapping.clinical.facts import DKA_CONCEPTS
from fhir_mapping.mapping.quantities import quote_text
from fhir_mapping.mapping.records import CodeClassification
from fhir_mapping.parsing.resources import CodeableConcept
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.tables import DIAGNOSES, TREATMENTS, normalize_name

_DIABETES_TYPES = frozenset({"t1d", "type2", "other_diabetes"})

# A qualifier outranks an unqualified name or code.
_DKA_PRECEDENCE = ("past_dka", "suspected_dka", "dka", "diabetic_coma", "undetermined_dka", ONSET_DKA)

# A code may have a prefix ("ICD10:E10.10", "DE101") or another separator. ICD-10-GM appends the certainty.
_EMBEDDED_CODE = re.compile(
    r"(?P<icd10>E[01]\d(?:[.,_ -]{0,2}\d{1,3})?)(?!\d) ?(?P<certainty>[AVZ]\b)?"
    r"|(?<![\d.])(?P<icd9>2(?:49|50)\.?\d\d?)(?!\d)"
    r"|(?<!\d)(?P<snomed>\d{8,18})(?!\d)"
)
_CERTAINTY_CONCEPTS = {"A": None, "V": "suspected_dka", "Z": "past_dka"}
_HISTORY_OF_DKA_SNOMED = "783231000000106"

_DKA = (
    r"(?:(?<![a-z])(?:eu?)?d\.?k\.?a(?:s\b)?(?![a-z])|(?:k|ch?)[eé]to[- ]?a[cz]i?d\w*|acidoc[eé]tose"
    r"|diab\w+ acidosis|acidosis diab\w+)"
)
_DKA_CODE = re.compile(r"\be[01]\d\.?1\d?\b|\b2(49|50)\.?1\d\b")
_DKA_NAME = re.compile(_DKA)
_NEGATED_DKA = re.compile(
    rf"\b(without|w/o|no|not|non|never|denie[sd]|negative for|free of|ohne|keine?|sin|sans)[ -]"
    r"((in|evidence|signs?|symptoms?|mention|of|for|diab\w+|history|hx|h/o|prior|previous(ly)?|past|recent|known|any"
    r"|further|interval|episodes?|admissions?|admitted|hospitali[sz]\w+|had|been|current(ly)?|now|concerns?"
    rf"|(coma|hypoglyc\w+|ketosis|ketones|complications?|hhs|symptoms|signs),? n?or|severe)\.? )*{_DKA}"
    r"|\b(risks?|prevent\w*|avoid\w*|screening|education|teaching|counsel\w+|family history"
    r"|(discussed|reviewed|warning) (the )?(signs|symptoms|signs and symptoms))"
    rf" ((of|for|on|about|future|further|diab\w+) )*{_DKA}"
    rf"|{_DKA}( history)? ?[:=-] ?(no|none|never|denied|absent|negative)\W*$"
    rf"|\b(alcoholic|starvation) {_DKA}"
    rf"|{_DKA}\W+((was|is) )?(ruled out|excluded|risk|prevention|education|teaching|screening|precautions)\b"
)
_FILLER = r"\W+((of|for|after|on|diab\w+|mild|moderate|severe|recurrent|early)\W+)*"
_PAST_DKA = re.compile(
    rf"\b(history|hx|h/o|s/p|post|previous|prior|past|recent|follow.?up|f/u){_FILLER}{_DKA}"
    rf"|{_DKA}\W+(history|follow.?up|f/u|in the past)\b"
)
_ONSET_DKA_NAME = re.compile(
    rf"(?<!since ){_DKA} (at|on) (the )?(time of )?(initial |diabetes )?(diagnosis|dx|onset)\b"
)
_ADMISSION_WORD = re.compile(r"\b(admi[st]\w+|hospitali[sz]\w+|p?icu|episode|treated|presented)\b")
# The cause does not qualify the diagnosis, unless it is one of non-diabetic ketoacidosis.
_CAUSE = re.compile(
    r"\b(due to|secondary to|2/2|caused by|precipitated by|triggered by|in (the )?setting of)\b"
    r"(?!.*(alcohol|starv|fasting|diet)).*"
)
_HEDGE = r"\b(r/o|v\.a|rule.?out|possible|probable|suspect\w*|suspicion|query|concern|likely|vs|versus|impending)\b"
_HEDGED_DKA = re.compile(
    rf"({_HEDGE}{_FILLER}|\? ?){_DKA}|{_DKA}( ?\?|\W+({_HEDGE}(?! (due|secondary|from))|resolved))"
)
_HEDGED_NAME = re.compile(rf"\?|{_HEDGE}")
_PLAIN_DKA_WORD = re.compile(
    rf"{_DKA}|d|k|a|diab\w+|mellitus|t[12]dm?|dm[12]?|iddm|type?|1|2|i|ii|with|without|w|o|and|in|due|to|of|associated"
    r"|coma|mild|moderate|severe|acute|recurrent|uncontrolled|not|at|goal|stated|as|juvenile|pa?ediatric|patient|new|onset"
    r"|dmii?|uncontrold|euglyc\w+|insulin|dependent|disorder|unspecified|hcc|cms|hhs|mit|bei"
)
_TYPE_NAMES = {
    concept: re.compile(
        rf"\b(t{digit}dm?|dm ?{digit})\b|\btype?[ -]?({digit}|{numeral})[ -](diab|dm\b)"
        rf"|\b(diab\w+( mellitus)?|dm)\W+(\w+\W+)?(type?|tipo)[ -]?({digit}|{numeral})\b(?!\.\d)"
    )
    for concept, digit, numeral in (("t1d", 1, "i"), ("type2", 2, "ii"))
}
# These name type 1 only if no type is stated: "insulin-dependent type 2 diabetes" does not.
_FORMER_TYPE1_NAME = re.compile(r"\biddm\b|\b(juvenile([ -]onset)?|(?<!non[ -])insulin[ -]dependent) (diab|dm\b)")
_OTHER_DISEASE = re.compile(r"myoton|dystroph|steinert|gestational|cystic fibrosis")
_NOT_OWN_DIABETES = re.compile(
    r"\b(family|fhx?|mother|father|maternal|paternal|parent|sibling|brother|sister|relative|risk|screening|insipidus"
    r"|mody|maturity|pre-?symptomatic|pre-?clinical|stage [12]|ruled out|excluded|unspecified type|or)\b"
    r"|\b(no|not|non|without|pre)[ -](evidence of )?(type?|t[12]d|diab|dm)"
)


def classify_diagnosis(terms: Terminology, concept: CodeableConcept) -> CodeClassification:
    """Return the terminology concepts of `concept`. Any mention of DKA that is not negated gives a DKA concept."""
    if terms.is_ignored(concept):
        return CodeClassification()
    diagnoses = terms.find_concepts(DIAGNOSES, concept)
    names = [normalize_name(name[:300]) for name in concept.get_names()]
    # ICD is listed exhaustively, so a valid code outranks a name. Other systems have gaps.
    has_icd_code = any(system.startswith("icd") for system, _ in terms.get_keys(concept))
    recovered = list(_recover_codes(concept, names, has_icd_code, has_dka_code="dka" in diagnoses))
    exclusion_reason = None
    if _DIABETES_TYPES.isdisjoint(diagnoses):
        types = [name for name in recovered if name in _DIABETES_TYPES]
        if not types and not has_icd_code:
            name_matches = [(name, kind) for name in names for kind in _find_named_types(name)]
            types = [
                kind for name, kind in name_matches if not (_NOT_OWN_DIABETES.search(name) or _HEDGED_NAME.search(name))
            ]
            if not types and (ambiguous := [name for name, kind in name_matches if kind == "t1d"]):
                exclusion_reason = (
                    f'"{quote_text(ambiguous[0])}" has no known code; if it should count, add it to [mapping]'
                )
        diagnoses += dict.fromkeys(types)
    texts = [*names, *(normalize_name(code[:300].replace("_", " ")) for code in concept.get_codes())]
    by_name = set(map(_classify_dka_name, texts))
    by_code = {*diagnoses, *recovered}
    if "dka" in by_code:
        # A qualifier applies to a code as it does to a name: "R/O E10.10".
        texts = [_DKA_CODE.sub("dka", text) for text in texts]
        by_name.update(map(_classify_dka_name, texts))
        if any(map(_NEGATED_DKA.search, texts)):
            by_name.add("suspected_dka")
    elif has_icd_code and "diabetic_coma" not in by_code and not by_name.isdisjoint(("dka", "undetermined_dka")):
        by_name.add("suspected_dka")  # the name contradicts the code
    if dka_concept := next((name for name in _DKA_PRECEDENCE if name in by_code or name in by_name), None):
        diagnoses = [*(name for name in diagnoses if name not in DKA_CONCEPTS), dka_concept]
    treatment = next(iter(terms.find_concepts(TREATMENTS, concept)), None)
    display_name = next((" ".join(name[:300].split())[:60] for name in concept.get_names() if diagnoses), None)
    return CodeClassification(
        tuple(diagnoses), treatment, terms.get_token(concept), exclusion_reason, name=display_name
    )


def apply_certainty(classification: CodeClassification, certainty: str | None) -> CodeClassification:
    """Apply an ICD-10-GM certainty: A is excluded, V is suspected and Z is a past condition."""
    if certainty not in _CERTAINTY_CONCEPTS:
        return classification
    concept = _CERTAINTY_CONCEPTS[certainty]
    return CodeClassification((concept,) if concept and not DKA_CONCEPTS.isdisjoint(classification.diagnoses) else ())


def classify_note(text: str) -> str | None:
    """Return the DKA concept of free text. It is "undetermined_dka" unless the text reports an event."""
    sentences = [normalize_name(sentence[:300]) for sentence in re.split(r"[;\n]|\. ", text[:20_000])]
    concepts = set()
    for sentence in sentences:
        concept = _classify_dka_name(sentence)
        is_event = concept == "dka" or (concept == "undetermined_dka" and _ADMISSION_WORD.search(sentence))
        concepts.add("suspected_dka" if is_event else concept)
    return next((name for name in ("suspected_dka", *_DKA_PRECEDENCE) if name in concepts), None)


def _find_named_types(name: str) -> list[str]:
    if _OTHER_DISEASE.search(name) and "diab" not in name:
        return []
    types = [kind for kind, pattern in _TYPE_NAMES.items() if pattern.search(name)]
    return types or (["t1d"] if _FORMER_TYPE1_NAME.search(name) and not _OTHER_DISEASE.search(name) else [])


def _recover_codes(
    concept: CodeableConcept, names: list[str], has_icd_code: bool, *, has_dka_code: bool
) -> Iterator[str]:
    """Yield the diabetes concepts of codes that have a missing or wrong system, a prefix or stray characters."""
    has_dka_name = any(map(_DKA_NAME.search, names))
    is_corroborated = has_dka_name or not names or any("diab" in name for name in names)
    codes = sorted(concept.get_codes())
    for text in codes or names:
        for match in _EMBEDDED_CODE.finditer(text[:300].upper()):
            if match["snomed"] == _HISTORY_OF_DKA_SNOMED:
                yield "past_dka"
            system = next(name for name in ("icd10", "icd9", "snomed") if match[name])
            code = re.sub(r"[\W_]", "", match[system])
            # "25011" may be any local identifier, and "E10" the category of the presymptomatic E10.A.
            is_distinctive = code != match[system] or system == "snomed" or (system == "icd10" and len(code) > 3)
            is_reliable = has_dka_name or (is_distinctive and (is_corroborated or not codes))
            concepts = DIAGNOSES.find_by_code(system, code)
            for name in concepts:
                if name in _DIABETES_TYPES and is_reliable and not match["certainty"]:
                    yield name
                elif name in DKA_CONCEPTS:
                    if match["certainty"]:
                        yield from filter(None, [_CERTAINTY_CONCEPTS[match["certainty"]]])
                    elif is_reliable or has_dka_code or name != "dka":
                        yield name
                    elif is_corroborated and not (has_icd_code and not names):
                        yield "undetermined_dka"
                    elif not has_icd_code or code != match[system]:  # beside an ICD code, "25010" is a local one
                        yield "suspected_dka"


def _classify_dka_name(name: str) -> str | None:
    name = _NEGATED_DKA.sub("", name)
    if not _DKA_NAME.search(name):
        return None
    if not _DKA_NAME.search(_ONSET_DKA_NAME.sub("", name)) and not re.search(r"\b(again|and (in )?\d|since)\b", name):
        return ONSET_DKA
    if _HEDGED_DKA.search(name):
        return "suspected_dka"
    if _PAST_DKA.search(name):
        return "past_dka"
    if _DKA_NAME.search(without_cause := _CAUSE.sub("", name)):
        name = without_cause
    words = re.findall(r"\w+", re.sub(r"\be1\d\.\d+", "", _DKA_NAME.sub("dka", name)))
    is_plain = all(map(_PLAIN_DKA_WORD.fullmatch, words))
    return "dka" if is_plain else "undetermined_dka"
