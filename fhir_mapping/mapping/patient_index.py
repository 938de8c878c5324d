"""Decide which Patient resources are one patient, and which patient each record's subject names."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

from fhir_mapping.errors import SourceError
from fhir_mapping.mapping.record_columns import PatientIdentity
from fhir_mapping.mapping.versions import select_newest
from fhir_mapping.parsing.references import Owner, ParsedReference


class PatientConflictError(SourceError):
    """Different patients have one id, and nothing states their servers."""


class _Node(NamedTuple):
    """One Patient id on one server. The resource may be absent, and known only from a link."""

    id: str
    server: str


class PatientIndex:
    """Groups Patients by `Patient.link`. Each group has one patient id: that of its surviving Patient."""

    def __init__(self, identities: Iterable[PatientIdentity]) -> None:
        self._patients = _select_current_patients(identities)
        self._servers = {node.server for node in self._patients} - {""}
        self._nodes_by_id: dict[str, list[_Node]] = defaultdict(list)
        self._nodes_by_token: dict[str, list[_Node]] = defaultdict(list)
        for node, patient in self._patients.items():
            self._nodes_by_id[node.id].append(node)
            for token in patient.tokens:
                self._nodes_by_token[token].append(node)
        self._groups = {node: [node] for node in self._patients}
        self._retired: set[_Node] = set()
        self._secondary: set[_Node] = set()
        self._merge_copies()
        self._merge_links()

        self._patient_ids: dict[_Node, str] = {}
        #: The surviving Patient, by patient id; a retired one if the survivor is absent.
        self.survivors: dict[str, PatientIdentity] = {}
        #: The ids merged into a patient, by patient id. Patients with none are omitted.
        self.merges: dict[str, tuple[str, ...]] = {}
        #: By retired id, the surviving id whose Patient is absent.
        self.missing_survivors: dict[str, str] = {}
        for group in {id(group): group for group in self._groups.values()}.values():
            self._register_group(group)

    def resolve_owner(self, owner: Owner) -> str | None:
        """Return the patient id, or None if `owner` names no one patient. An absent Patient's id is not a survivor."""
        server = owner.subject_server if owner.subject_server in self._servers else owner.server
        nodes = self._find_nodes(server, owner.id, None) or self._find_nodes(server, None, owner.token)
        # A literal id can name a patient outside the cohort, but a `urn:` has no meaning outside its Bundle.
        if not nodes and owner.id and not _is_urn(owner):
            return f"{server}/Patient/{owner.id}"
        patient_ids = {self._patient_ids[node] for node in nodes}
        return patient_ids.pop() if len(patient_ids) == 1 else None

    def resolve_id(self, requested_id: str) -> str:
        """Return the patient id for a surviving or retired id, or raise SourceError."""
        if requested_id in self.survivors and not self.is_survivor_absent(requested_id):
            return requested_id
        server, _, resource_id = requested_id.rpartition("/Patient/")
        nodes = [node for node in self._nodes_by_id.get(resource_id, ()) if server in ("", node.server)]
        patient_ids = sorted({self._patient_ids[node] for node in nodes})
        if not patient_ids:
            raise SourceError(f"the Patient is not among the records: no Patient with the id {requested_id!r}")
        if len(patient_ids) > 1:
            raise SourceError(f"several servers use the id {requested_id!r}; give one of {', '.join(patient_ids)}")
        if self.is_survivor_absent(patient_ids[0]):
            raise SourceError("the Patient was merged into another, which is not among the records")
        return patient_ids[0]

    def is_survivor_absent(self, patient_id: str) -> bool:
        return any(merged_id in self.missing_survivors for merged_id in self.merges.get(patient_id, ()))

    def _find_nodes(self, server: str, resource_id: str | None, token: str | None) -> list[_Node]:
        nodes = self._nodes_by_id.get(resource_id, []) if resource_id else self._nodes_by_token.get(token or "", [])
        if same_server := [node for node in nodes if node.server == server]:
            return same_server
        # An identifier is valid on any server. A base URL with no Patient may be a proxy's name for another.
        return [node for node in nodes if not (resource_id and node.server and server in self._servers)]

    def _merge_copies(self) -> None:
        """Merge one Patient that was read under two base URLs."""
        for nodes in self._nodes_by_id.values():
            for first, second in combinations(nodes, 2):
                patient, other = self._patients[first], self._patients[second]
                if patient.birth_date == other.birth_date and _share_identifier(patient, other):
                    self._merge(first, second)

    def _merge_links(self) -> None:
        for node, patient in self._patients.items():
            for link in patient.links:
                if other := self._find_link_target(node, link.other):
                    is_replacement = link.type in ("replaced-by", "replaces")
                    # `seealso` is also misused for relatives.
                    if not is_replacement and (self._differ_in_birth_date(node, other) or self._are_twins(node, other)):
                        continue
                    self._merge(node, other)
                    if is_replacement:
                        self._retired.add(node if link.type == "replaced-by" else other)
                    elif link.type == "refer":
                        self._secondary.add(node)

    def _find_link_target(self, node: _Node, target: ParsedReference) -> _Node | None:
        server = target.server or node.server
        nodes = [other for other in self._find_nodes(server, target.id, target.token) if other != node]
        if node.server and server != node.server:
            # A link to another server must not capture a local Patient who has the same id.
            nodes = [other for other in nodes if other.server == server or not self._differ_in_birth_date(node, other)]
        if not nodes and target.id and target.id != node.id:
            nodes = [_Node(target.id, server)]
            self._nodes_by_id[target.id] += nodes
        return nodes[0] if len(nodes) == 1 else None

    def _differ_in_birth_date(self, *nodes: _Node) -> bool:
        return len({self._patients[node].birth_date for node in nodes if node in self._patients} - {None}) > 1

    def _are_twins(self, *nodes: _Node) -> bool:
        patients = [self._patients[node] for node in nodes if node in self._patients]
        sexes, birth_orders = {item.sex for item in patients}, {item.birth_order for item in patients}
        return len(sexes - {None}) > 1 or len(birth_orders - {None}) > 1

    def _merge(self, first: _Node, second: _Node) -> None:
        smaller, larger = sorted((self._groups.setdefault(node, [node]) for node in (first, second)), key=len)
        if smaller is not larger:
            larger += smaller
            self._groups.update(dict.fromkeys(smaller, larger))

    def _register_group(self, group: list[_Node]) -> None:
        survivor = self._select_survivor(group)
        patient_id = self._format_id(survivor)
        self._patient_ids.update(dict.fromkeys(group, patient_id))
        merged_ids = tuple(sorted({self._format_id(node) for node in group} - {patient_id}))
        if survivor not in self._patients:
            self.missing_survivors.update(dict.fromkeys(merged_ids, patient_id))
            survivor = min(node for node in group if node in self._patients)
        self.survivors[patient_id] = self._patients[survivor]
        if merged_ids:
            self.merges[patient_id] = merged_ids

    def _select_survivor(self, group: list[_Node]) -> _Node:
        if len(group) == 1:
            return group[0]
        candidates = [node for node in group if node not in self._retired] or group  # a cycle retires every node
        present = {node: self._patients[node] for node in candidates if node in self._patients}
        # Update times are not used: the id would change whenever one of the linked Patients is edited.
        return min(present or candidates, key=lambda node: (
            node in self._secondary, node in present and not present[node].is_active, node
        ))  # fmt: skip

    def _format_id(self, node: _Node) -> str:
        """Qualify the id with its server if another patient has it too."""
        is_shared = any(self._groups[other] is not self._groups[node] for other in self._nodes_by_id[node.id])
        return f"{node.server}/Patient/{node.id}" if is_shared and node.server else node.id


def _is_urn(owner: Owner) -> bool:
    return owner.token.startswith("urn:") and owner.token.endswith(f":{owner.id}")


def _select_current_patients(identities: Iterable[PatientIdentity]) -> dict[_Node, PatientIdentity]:
    """Return the latest version of each Patient that is not deleted, in sorted order."""
    copies_by_id: dict[str, dict[str, list[PatientIdentity]]] = defaultdict(lambda: defaultdict(list))
    for identity in identities:
        copies_by_id[identity.id][identity.server].append(identity)
    patients = {}
    for resource_id, copies_by_server in sorted(copies_by_id.items()):
        if len(copies_by_server) == 2 and "" in copies_by_server:
            copies_by_server[max(copies_by_server)] += copies_by_server.pop("")
        for server, copies in sorted(copies_by_server.items()):
            newest = select_newest(copies)
            latest = max(newest, key=lambda copy: (copy.is_deleted, len(copy.links), repr(copy)))
            for copy in copies:
                _check_same_patient(latest, copy, is_ordered=copy not in newest and not _share_version(latest, copy))
            if not latest.is_deleted:
                patients[_Node(resource_id, server)] = latest
    return patients


def _check_same_patient(latest: PatientIdentity, copy: PatientIdentity, *, is_ordered: bool) -> None:
    """A new version may correct a name, a birth date or the identifiers, but not several of them."""
    birth_date_differs = len({latest.birth_date, copy.birth_date} - {None}) > 1
    name_differs = len({latest.name, copy.name} - {None}) > 1
    identifiers_differ = bool(latest.tokens and copy.tokens) and not _share_identifier(latest, copy)
    if _share_identifier(latest, copy) and is_ordered:
        return
    if birth_date_differs + name_differs + identifiers_differ > 1 or (birth_date_differs and not is_ordered):
        raise PatientConflictError(
            f"Patient/{latest.id} is the id of two different patients; keep each server's files in its own directory,"
            " or remove the outdated copy"
        )


def _share_version(first: PatientIdentity, second: PatientIdentity) -> bool:
    return first.version is not None and str(first.version) == str(second.version)


def _share_identifier(first: PatientIdentity, second: PatientIdentity) -> bool:
    return any("|" in token and token in second.tokens for token in first.tokens)
