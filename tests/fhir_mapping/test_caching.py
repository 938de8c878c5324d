from fhir_mapping.caching import MAX_CACHED_CHARACTERS, cache_by_size


def test_cache_is_cleared_only_after_keys_exceed_size_limit():
    calls = []
    record_call = cache_by_size(calls.append)
    for key in ("a", "b", "a"):
        record_call(key)
    assert calls == ["a", "b"]

    for key in ("x" * MAX_CACHED_CHARACTERS, "c", "a"):
        record_call(key)
    assert calls[3:] == ["c", "a"]
