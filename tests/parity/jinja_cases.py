"""Templates for test_chat_template.py to compare with jinja2. In them, `v` is VALUES."""

VALUES = {
    "role": "user",
    "s": " \u3000Héllo, wörld 🙂\x85\n",
    "greek": "ΟΔΟΣ ΣΑΣ straße ǆem İz ﬁn o'neil-x",
    "quotes": 'it\'s "so"\\ \t\x00\x7f\xa0\u200b\U000e0001 <&>',
    "lines": "a\r\n\nb\u2028c\n",
    "empty": "",
    "nothing": None,
    "yes": True,
    "n": 7,
    "m": -3,
    "zero": 0,
    "x": 2.5,
    "floats": [1.0, -0.0, 0.1, 1e15, 1e16, 1e-4, 1e-5, 123456789.123, 1.5e300, 5e-324],
    "numbers": [3, 1, 2, 1],
    "words": ["b", "A", "a", "Ç"],
    "d": {"b": 1, "A": [None, {}], "items": "key", "pop": 2, "c": []},
    "people": [{"name": "Zoë", "age": 30, "pet": {"kind": "cat"}}, {"name": "al", "age": 4}, {"name": "Bo", "age": 30}],
}

EXPRESSIONS = r"""
dict({'a': 1, 'b': 2}, c=3, **{'a': v.n}), dict(**{}), [1, 2] | join(**{'d': '-'}), '{x}'.format(**{'x': 1})
1 + 2 * 3 - 4 / 8, 7 // 2, v.m // 2, v.m % 5, v.n % v.m, v.x // -1, v.x % -1, 2 ** 10, 2 ** v.m, 2 ** 3 ** 2, -v.n ** 2
1_000, 1e3, 1.5E-3, true + True, +v.yes, none, None, (), (1,), [1, 2,], {'a': {'b': 1}}, {1: 'a', 1.0: 'b', true: 'c'}
v.floats, v.floats | tojson, v.x * 1e308, (v.x * 1e308) | tojson, 1 / 3
'a' "b" 'c', '\x41\u00e9\U0001F642\101\n\t\\\'\q\é', '}}', "%}"
1 ~ 2 * 3 ~ none ~ missing ~ [1.0], 'ab' * 2, 2 * [0], 'a' * -1, [1] + [2], (1,) + (2,)
1 < 2 <= 2, 1 < 2 > 3, 'é' > 'z', [1, 2] < [1, 2, 0], 1 == 1.0 == true
[1] == (1,), {'a': 1, 'b': 2} == {'b': 2, 'a': 1}
'ö' in v.s, '' in '', 'b' in v.d, 5 not in v.numbers, 1 in missing, not 1 in [1], missing in [1], missing in v.d
0 or '' or 'x', 1 and [], none or missing, 'y' if v.zero, 1 if 0 else 2 if 0 else 3, not not 3
v.s[2], v.s[-3], v.s[99], v.s[2:7], v.s[::-1], v.s[-5:], v.s[:-99], v.s[1::3], v.s[7:2:-2], v.s | length
v.numbers[1:], v.numbers[::-1], v.numbers[9], v.numbers.0, v.people.0.pet.kind, v.numbers[true], v.numbers['a']
v.d['items'], v.d.items() | list, v.d.pop, v.d['pop'], v.d.keys(), v.d.values(), v.d.items(), {}['items'] is defined
v.d.get('b'), v.d.get('z'), v.d.get('z', 5), v.nothing.x, v.n.x, v.s.content is defined, v.d.__class__, v.d.copy()
missing, missing | length, missing | list, missing == also, missing != none, missing | string, missing | trim
missing | default('a'), none | default('a'), '' | d('a', true), missing | default, v.n | default(1, boolean=true)
v.quotes, [v.quotes, "'", '"'], v.quotes | tojson, (v.quotes ~ v.s) | tojson(ensure_ascii=true), v.quotes | e
v.d | tojson, v.d | tojson(indent=2), v.d | tojson(indent='\t', sort_keys=true), v.d | tojson(separators=(',', ':'))
{1: 2, none: (3,), true: 0, 1.5: ''} | tojson, [[]] | tojson(indent=0), 'a' | tojson(true)
'<' + ('<' | safe) + '"', '<' ~ ('<' | safe), v.d | tojson | safe, '<' | safe | e, '<' | safe is string
v.s.strip(), v.s.lstrip(), v.s.rstrip(), v.s.strip('\n\x85🙂 '), v.s | trim, 'xax' | trim('x'), 5 | trim
v.s.split(), v.s.split(none, 1), v.s.rsplit(none, 1), v.s.split('l'), v.s.split('l', maxsplit=1), 'aaa'.rsplit('aa')
v.lines.splitlines(), v.lines.splitlines(true), v.s.partition('l'), v.s.rpartition('l'), 'a'.rpartition('b')
v.s.replace('l', 'LL'), v.s.replace('l', '', 2), 'é🙂'.replace('', '-'), 'ab'.replace('', '-', 2), 11 | replace(1, 2, 1)
v.s.find('w'), v.s.rfind('l'), v.s.find('?'), v.s.index('🙂'), v.s.count('l'), v.s.count(''), v.numbers.index(2)
v.s.startswith(' '), v.s.endswith(('x', '\n')), 'ab'.removeprefix('a'), 'ab'.removesuffix('a'), v.numbers.count(1)
v.greek.lower(), v.greek.upper(), v.greek.title(), v.greek.capitalize(), v.greek | title, v.greek | capitalize
v.greek | upper, none | lower, 'a1' is lower, 'A1'.isupper(), '1'.islower(), ' \n'.isspace(), ''.isspace()
'-'.join(v.words), v.numbers | join, v.people | join(', ', attribute='name'), v.d | join('|'), 'ab' | list
'%s, %r, %d%%' % ('a', 'a', 3), '%s' % [1]
'%s-%s' | format(1, none), '{}{{{}}}'.format(1, 'a'), '{1}{k}'.format(0, 1, k=2)
v.lines | indent, v.lines | indent(2, true), v.lines | indent('> ', blank=true), '' | indent(first=true)
'12' | int, ' -1_2 ' | int, '1.9' | int, 'x' | int(5), -2.7 | int, none | int, '1e2' | float, 'x' | float, true | float
v.x | round, 3.5 | round, 2.675 | round(2), v.n | round, v.m | abs, -v.x | abs
v.words | sort, v.words | sort(reverse=true), v.words | sort(case_sensitive=true), v.people | sort(attribute='age')
v.d | dictsort, {'a': 2, 'b': 1} | dictsort(by='value'), v.d | items | list, missing | items | list
v.words | unique | list, v.words | min, v.numbers | max, v.people | max(attribute='age'), [] | max, v.numbers | sum
v.words | first, v.words | last, [] | first, v.d | last, v.s | reverse, v.numbers | reverse | list, v.d | count
v.people | map(attribute='pet.kind', default='-') | list, v.words | map('replace', 'a', 'b') | list
none | map('trim') | list
v.numbers | select('odd') | list, v.numbers | reject('>', 1) | list, [0, 1, ''] | select | list
v.people | selectattr('pet') | list, v.people | rejectattr('age', 'eq', 30) | first, v.people | sum('age', 1)
'true' if [] | select else 'false', range(3) | list, range(5, 0, -2) | list, range(4)[1:] | list
dict(v.d, z=1), dict([(1, 2)])
v.n is divisibleby 7, v.n is not even, 1 is in [1], 1 is ne(2), v.yes is sameas true, 1 is true, v.nothing is none
v.yes is number, v.yes is integer, v.yes is boolean, v.x is float, v.d is sequence, v.s is iterable, v.n is iterable
missing is iterable, missing is sequence, missing is mapping, range is callable, documents, tools, add_generation_prompt
strftime_now('%Y %% %z|') | length, strftime_now('%f') | length, strftime_now(''), bos_token, pad_token is defined
"""

STATEMENTS = r"""
{% for n in v.numbers %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last }}{% endfor %}
{% for n in v.numbers if n != 1 %}{{ loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b') }}{% endfor %}
{% for n in [] %}a{% else %}b{% endfor %}{% for n in missing %}a{% else %}c{% endfor %}
{% for c in v.s %}{{ c }}.{% endfor %}
{% for n in v.numbers %}{% if n == 1 %}{% continue %}{% elif n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}
{% for n in v.numbers %}{% break %}{% else %}else{% endfor %}
{% for a in [1, 2] %}{% for b in [3] if loop.first %}{{ loop.index }}{% else %}{{ loop.index }}!{% endfor %}{% endfor %}
{% for k, (a, b) in {'x': (1, 2)}.items() %}{{ k, a, b }}{% endfor %}{{ k }}{% for n in 1, 2: %}{{ n }}{% endfor %}
{% set a = 1 %}{% for n in v.numbers %}{{ a }}{% set a = a + n %}{{ a }}{% endfor %}{{ a }}
{% if true %}{% set a = 1 %}{% endif %}{{ a }}{% set a, b = 'xy' %}{{ b }}{% set c = 1, 2 %}{{ c }}
{% set s = namespace(done=false) %}{% for n in v.numbers if not s.done %}{{ n }}{% set s.done = n == 1 %}{% endfor %}
{% set s = namespace({'a': 1}, b=2) %}{% set s.me = s %}{{ s.me.a, s['b'], s.c }}{% set s.a %}x{% endset %}{{ s.a }}
{% set a | upper | replace('A', 'b') %}a{% set hidden = 1 %}{{ v.n }}{% endset %}{{ a }}{{ hidden }}
{% filter trim | upper %} a {% endfilter %}{% generation %}{% set a = 1 %}b{% endgeneration %}{{ a }}
{% macro f(a, b=a + 1, c='c') %}{{ a, b, c }}{% endmacro %}{{ f(1) }}{{ f(1, c=2) }}{{ f(b=0) | length }}
{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(20) }}
{% macro f() %}{{ z }}{{ n }}{% set z = 2 %}{% endmacro %}{% set z = 1 %}{% for n in 'a' %}{{ f() }}{% endfor %}
{% for n in [1, 2] %}{% macro f() %}{{ n }}{% endmacro %}{{ f() }}{% endfor %}
{% set g = v.numbers | select %}{{ g | first }}{{ g | list }}{{ g | list }}{% set get = v.d.get %}{{ get('b') }}
{% if false %}{{ 1 | no_such_filter }}{{ 1 is no_such_test }}{% endif %}{{ 1 if true else 1 | no_such_filter }}
{% raw %}{{ a }}{% if %}{% endraw %} {%- raw -%} b {%- endraw -%} {# {{ #} { } }} %} #}
"""

SNIPPETS = ["{{ " + line + " }}" for line in EXPRESSIONS.strip().split("\n")] + STATEMENTS.strip().split("\n")

FAILING = r"""
{{ dict(**[1]) }}
{{ dict(**{1: 2}) }}
{{ dict(a=1, **{'a': 2}) }}
{{ missing.a }}
{{ missing + 1 }}
{{ missing() }}
{{ missing | tojson }}
{{ missing | int }}
{{ 'a' + v.nothing }}
{{ v.n / v.zero }}
{{ v.n < 'a' }}
{{ 1 in v.s }}
{{ [] in v.d }}
{{ v.numbers[::v.zero] }}
{{ v.nothing | length }}
{{ v.numbers | select | length }}
{{ v.d.keys() | tojson }}
{{ v.numbers.append(1) }}
{{ v.d.update({}) }}
{{ v.s.split('') }}
{{ v.s | trim(1, 2) }}
{{ range(100001) }}
{{ raise_exception('no') }}
{% for a in v.nothing %}{% endfor %}
{% set a, b = v.numbers %}
{% set v.a = 1 %}
{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}
{% macro f(a) %}{% endmacro %}{{ f(1, a=2) }}
{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}
{% for a in [] %}{{ 1 | no_such_filter }}{% endfor %}
{% if true %}{{ 1 is no_such_test }}{% endif %}
{% break %}
{% do 1 %}
{% if true %}
{% if true %}{% endfor %}
{{ (1 }}
{{ 1 2 }}
{{ 'a }}
{{ }}
{# a
""".strip().split("\n")

# For each type, its literal values and its forms. Each <type> in a form is filled with an expression of that type.
GRAMMAR = {
    "int": (
        "v.n; v.m; v.zero; 1; 2; v.yes",
        "<int> + <int>; <int> - <int>; <int> * <int>; <int> // <int>; (<int>) % <int>; -(<int>); (<str>) | length; "
        "(<list>) | length; (<num>) | int; (<str>).find(<str>); (<str>).count(<str>); (<int>) | abs",
    ),
    "num": ("v.x; 0.1; 1e-7; v.n", "<num> * <int>; <num> / <num>; <num> // <num>; <num> % <num>; <int> - <num>"),
    "str": (
        "v.s; v.greek; v.quotes; v.lines; v.empty; 'l'; ' '",
        "<str> + <str>; <any> ~ <any>; (<str>)[<int>:]; (<str>)[<int>:<int>:<int>]; (<str>).strip(<str>); "
        "(<any>) | trim; (<any>) | string; (<any>) | tojson; (<any>) | tojson(indent=<int>); (<str>) | upper; "
        "(<str>) | title; (<str>).lower(); (<str>).title(); (<str>).replace(<str>, <str>, <int>); "
        "(<list>) | join(<str>); (<str>) | indent(<int>); (<str>) * (<int> % 3); (<str> if <bool> else <str>)",
    ),
    "list": (
        "v.numbers; v.words; v.people; v.floats; []",
        "[<any>, <any>]; <list> + <list>; (<list>)[<int>:<int>]; (<list>)[::<int>]; (<str>).split(<str>, <int>); "
        "(<str>).rsplit(none, <int>); (<str>).split(); (<list>) | sort; (<list>) | unique | list; "
        "(<list>) | reverse | list; (<list>) | select | list; (<list>) | map('string') | list; (<str>) | list",
    ),
    "bool": (
        "true; false",
        "<any> == <any>; <num> < <num> <= <int>; <str> >= <str>; <any> in <list>; <str> not in <str>; "
        "not <any>; <bool> and <bool> or <bool>; (<any>) is string; (<any>) is not sequence; (<any>) is number",
    ),
    "any": (
        "missing; v.nothing; v.d",
        "(<int>); (<num>); (<str>); (<list>); (<bool>); (<any> or <any>); (<any> and <any>); (<any> if <any>); "
        "(<list>)[<int>]; (<str>)[<int>]; (<any>).name; (<any>) | default(<any>); (<list>) | last; "
        "(<any> + <any>); {<str>: <any>}; (<any>, <any>)",
    ),
}


def expand(rng, kind, depth):
    values, forms = GRAMMAR[kind]
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(values.split("; "))
    form = rng.choice(forms.split("; "))
    for part in GRAMMAR:
        while f"<{part}>" in form:
            form = form.replace(f"<{part}>", expand(rng, part, depth - 1), 1)
    return form


def random_expression(rng):
    return "{{ " + expand(rng, rng.choice(list(GRAMMAR)), 3) + " }}"


def random_layout(rng):
    """Returns a template of text and tags with every kind of white-space control."""

    def text():
        return "".join(rng.choices([" ", "\t", "\n", "\n", "\r\n", "\r", "\xa0", "x"], k=rng.randrange(4)))

    def tag(opening, inside, closing):
        before, after = rng.choice(["", "", "-", "+"]), rng.choice(["", "", "-", "+" if opening != "{{" else ""])
        return f"{text()}{opening}{before} {inside} {after}{closing}{text()}"

    def piece():
        block = tag("{%", "if true", "%}") + tag("{%", "endif", "%}")
        raw = tag("{%", "raw", "%}") + tag("{%", "endraw", "%}")
        return rng.choice([block, block, raw, tag("{{", "1", "}}"), tag("{#", "note", "#}")])

    return piece() + piece() + piece()
