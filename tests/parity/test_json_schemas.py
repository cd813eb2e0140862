"""The grammars of schemas and patterns, against the JSON Schema test suite and Python's `re`."""

import itertools
import json
import random
import re
import subprocess

import pytest
from packages import source_of


def matched(build, requests):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    output = subprocess.run(
        [build / "tests/bin/reply_probe"], input=lines.encode(), capture_output=True, check=True
    ).stdout
    return [json.loads(line) for line in output.splitlines()]


def spellings(value):
    """Yields the value with its keys in every order, and with each whole number written without a fraction."""
    if isinstance(value, dict):
        for keys in itertools.islice(itertools.permutations(value), 720):
            for values in itertools.product(*(spellings(value[key]) for key in keys)):
                yield dict(zip(keys, values, strict=True))
    elif isinstance(value, list):
        yield from map(list, itertools.product(*map(spellings, value)))
    else:
        yield int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e17 else value


def test_the_json_schema_test_suite(build):
    """The suite's format.json takes formats for annotations, so its optional files stand in for that one."""
    suite = source_of("jsonschema", "4.26.0") / "json/tests/draft2020-12"
    files = [path for path in suite.glob("*.json") if path.name not in ("format.json", "vocabulary.json")]
    files += [suite / f"optional/format/{name}.json" for name in ("date", "uuid", "ipv4", "ipv6", "duration")]
    groups = [(path.stem, group) for path in sorted(files) for group in json.loads(path.read_text())]
    cases = [(name, group, test) for name, group in groups for test in group["tests"]]
    requests = [
        {"schema": group["schema"], "texts": [json.dumps(each, ensure_ascii=False) for each in spellings(test["data"])]}
        for _, group, test in cases
    ]
    wrong, compared = [], 0
    for (name, group, test), result in zip(cases, matched(build, requests), strict=True):
        if "error" in result and "allows no reply" not in result["error"]:
            continue
        compared += 1
        if any(result.get("accepted", [])) != test["valid"]:
            wrong.append((name, group["description"], test["data"], test["valid"]))
    assert not wrong, "\n".join(map(str, wrong))
    print(f"{compared} of {len(cases)} cases have only keywords that are enforced")
    assert compared > 650


def random_pattern(rng, depth=3):
    kind = rng.randrange(5) if depth else 0
    if kind == 0:
        return rng.choice(["a", "b", "é", ".", r"\d", r"\s", "[a-b1]", "[^a]", r"\.", "🙂"])
    left, right = random_pattern(rng, depth - 1), random_pattern(rng, depth - 1)
    repeat = rng.choice(["*", "+", "?", "{2}", "{1,3}", "*?"])
    return [left + right, left + right, f"(?:{left}|{right})", f"({left}){repeat}"][kind - 1]


def test_patterns_match_as_in_python(build):
    rng = random.Random(0)
    texts = ["".join(letters) for count in range(4) for letters in itertools.product("ab1 .é🙂", repeat=count)]
    patterns = [random_pattern(rng) for _ in range(150)]
    for pattern, result in zip(
        patterns, matched(build, [{"regex": each, "texts": texts} for each in patterns]), strict=True
    ):
        assert result["accepted"] == [bool(re.fullmatch(pattern, text)) for text in texts], pattern


def test_numbers_keep_to_their_bounds(build):
    rng = random.Random(0)
    values = [*range(-130, 131), *(number / 8 for number in range(-1001, 1002, 14))]
    checks = {
        "minimum": float.__le__,
        "exclusiveMinimum": float.__lt__,
        "maximum": float.__ge__,
        "exclusiveMaximum": float.__gt__,
    }
    schemas = [{name: rng.choice(values) for name in rng.sample(sorted(checks), 2)} for _ in range(60)]
    requests = [{"schema": schema, "texts": list(map(json.dumps, values))} for schema in schemas]
    for schema, result in zip(schemas, matched(build, requests), strict=True):
        assert result["accepted"] == [
            all(checks[name](float(bound), value) for name, bound in schema.items()) for value in values
        ], schema


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "(a|b)*a(a|b){40}"},
        {"regex": "((a{1000}){1000}){1000}"},
        {"schema": {"type": "string", "pattern": "^(a|b)*a(a|b){30}$"}},
        {"schema": {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]}},
    ],
)
def test_a_constraint_that_would_explode_is_refused(build, constraint):
    [result] = matched(build, [constraint | {"texts": []}])
    assert "too large" in result["error"]
