"""What counts towards a kernel's hash, and what does not."""

import shutil
from pathlib import Path

import pytest

from tunekit.kernels.build import identity
from tunekit.kernels.build.includes import included_parts
from tunekit.kernels.build.render import environment, render
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import BUILT_IN, built_in
from tunekit.kernels.target import for_arch
from tunekit.paths import TEMPLATES
from tunekit.problem import Problem

TARGET = for_arch("sm_90")
FEATURES = [
    {},
    {"mask": "bool", "dropout": 0.1},
    {"mask": "additive", "alibi": True, "softcap": 30.0},
    {"page": 16},
    {"page": 16, "kv_dtype": "e4m3", "alibi": True},
    {"dim": 512},
    {"dim": 512, "page": 16},
    {"dim": 320, "v_dim": 256, "page": 1, "latent": True, "batch_invariant": True},
    {"dim": 576, "v_dim": 512, "page": 16, "latent": True},
    {"backward": True},
    {"backward": True, "mask": "bool", "dropout": 0.1},
    {"backward": True, "dim": 512},
    {"backward": True, "dim": 512, "mask": "additive", "mask_gradient": True},
]
ALIKE = [
    ("cuda", "a = b; // one\nc();", "a=b;\n\n  /* two\n lines */ c( );"),
    ("cuda", "f(a,\n  b);", "f(a, b); {# why #}"),
    ("cuda", "#pragma unroll\nfor (;;) {}", "  #pragma  unroll  // all\nfor(;;){ }"),
    ("cuda", "{% if a %}\nint n = {{ n }};\n{% endif %}", "  {%  if a %}\n    int n = {{n}};\n  {% endif %}"),
    ("cuda", "a; // it's {{ n }} rows\nb;", "a;\nb;"),
    ("triton", 'def f():\n    """Adds."""\n    return a+b  # sum\n', "\ndef f():\n\n  # no\n    return a + b\n"),
    ("triton", "x = f(a,\n      b)\n", "x = f(a, b)\n"),
    ("triton", '"""The module."""\nimport a\n', "import a\n"),
]
DIFFERENT = [
    ("cuda", "a + +b;", "a ++b;"),
    ("cuda", "unsigned int a;", "unsignedint a;"),
    ("cuda", 'asm("mov a; // b");', 'asm("mov a; // c");'),
    ("cuda", 'asm("a b");', 'asm("ab");'),
    ("cuda", "#define F(x) x", "#define F (x) x"),
    ("cuda", "#define A\nb;", "#define A b;"),
    ("cuda", "f{{ n }};", "f {{ n }};"),
    ("cuda", "// {% if a %}\nb;\n// {% endif %}", "// {% if c %}\nb;\n// {% endif %}"),
    ("cuda", "// a \\\nb;", "// a\nb;"),
    ("cuda", '{{ "//".join(a) }} b;', '{{ "//".join(a) }} c;'),
    ("cuda", '"{{ ", ".join(a) }}"', '"{{ ",".join(a) }}"'),
    ("cuda", "{{ a // 2 }};", "{{ a // 4 }};"),
    ("triton", "if a:\n    b()\n    c()\n", "if a:\n    b()\nc()\n"),
    ("triton", "x = a // 2\n", "x = a // 4\n"),
    ("triton", 'x = "# a"\n', 'x = "# b"\n'),
    ("triton", 'x = asm(\n    """mov a""")\n', 'x = asm(\n    """mov b""")\n'),
    ("triton", 'x = """mov a"""\n', 'x = """mov b"""\n'),
    *[("triton", *(f"{{% if a %}}\nf(\n{{% else %}}\ng(\n{{% endif %}}\n)\nif b:\n  c\n{d}" for d in ("d", "  d")))],
]


@pytest.mark.parametrize(("language", "one", "other"), ALIKE)
def test_comments_and_white_space_do_not_count(language, one, other):
    assert identity.tokens(one, language) == identity.tokens(other, language)


@pytest.mark.parametrize(("language", "one", "other"), DIFFERENT)
def test_all_that_can_reach_the_compiler_counts(language, one, other):
    assert identity.tokens(one, language) != identity.tokens(other, language)


def variant_of(family, **flags):
    problem = Problem.of(**{"seq": 1024, "dim": 64} | flags)
    return Variant(family, problem.spec, family.default(problem, TARGET), TARGET)


def hash_of(family, **flags):
    return variant_of(family, **flags).source_hash


def edited(name, folder, part, line):
    """The family, with a line added to one part in a copy of the templates."""
    original = built_in(name)
    shutil.copytree(TEMPLATES / original.language, folder)
    (folder / part).write_text(f"{(folder / part).read_text()}\n{line}\n")
    return type("Edited", (type(original),), {"template_folders": (folder,)})()


@pytest.mark.parametrize(
    ("name", "part", "comment", "code"),
    [("cuda_sm90", "forward/softmax.cuh", "// why", "int x;"), ("triton", "parts/loads.py.j2", "# why", "x = 1")],
)
def test_an_included_part_counts_and_a_comment_in_it_does_not(tmp_path, name, part, comment, code):
    assert hash_of(edited(name, tmp_path / "comment", part, comment)) == hash_of(built_in(name))
    assert hash_of(edited(name, tmp_path / "code", part, code)) != hash_of(built_in(name))


@pytest.mark.parametrize(
    ("name", "part", "including", "others"),
    [
        ("cuda_sm90", "common/dropout.cuh", {"dropout": 0.1}, {}),
        ("cuda_sm90", "forward/scores/boolean_mask.cuh", {"mask": "bool"}, {"mask": "additive"}),
        ("cuda_sm80", "sm80/forward/blocks_in_range.cuh", {}, {"mask": "bool"}),
        ("cuda_sm90_paged", "sm90/paged/widen.cuh.j2", {"page": 16, "kv_dtype": "e4m3"}, {"page": 16}),
        ("cuda_sm90", "common/spare_rows.cuh", {"ragged": "packed"}, {"ragged": "padded"}),
        ("triton", "parts/pages.py.j2", {"page": 16}, {}),
    ],
)
def test_a_part_counts_only_where_it_is_included(tmp_path, name, part, including, others):
    family, original = edited(name, tmp_path / "edited", part, "x"), built_in(name)
    assert hash_of(family, **including) != hash_of(original, **including)
    assert hash_of(family, **others) == hash_of(original, **others)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_part_that_jinja_loads_counts(name, monkeypatch):
    family, loaded, rendered = built_in(name), set(), 0
    jinja = environment(family.template_folders, family.language)
    get_template = jinja.get_template

    def recording(*arguments, **named):
        loaded.add(Path((template := get_template(*arguments, **named)).filename))
        return template

    monkeypatch.setattr(jinja, "get_template", recording)
    for flags in FEATURES:
        problem = Problem.of(**{"seq": 1024, "dim": 64} | flags)
        if family.why_unsupported(problem.spec, TARGET) is None:
            loaded.clear()
            render(variant := variant_of(family, **flags))
            parts = included_parts(family.template, family.template_folders)
            assert loaded == {part.path for part in parts if part.is_reached(identity.switches(variant))}
            rendered += 1
    assert rendered >= 2


@pytest.mark.parametrize(
    ("before", "after", "reached"),
    [
        ("{% if off %}", "{% endif %}", False),
        ("{%- if not on -%}", "{% endif %}", False),
        ("{% if on %}{% elif on %}", "{% endif %}", False),
        ("{% if on %}{% if off %}{% endif %}{% else %}", "{% endif %}", False),
        ("{% if off %}{% elif off %}{% else %}", "{% endif %}", True),
        ("{% if off %}{% endif %}", "", True),
        ("{% if off or on %}", "{% endif %}", True),
        ("{% if on %}{% for x in [] %}{% else %}", "{% endfor %}{% endif %}", True),
        ("{% set off = 1 %}{% if off %}", "{% endif %}", True),
        ("{% for off in [1] %}{% if off %}", "{% endif %}{% endfor %}", True),
        ("{% raw %}{% if off %}{% endraw %}{# {% if off %} #}", "", True),
    ],
)
def test_the_conditions_around_a_part_are_read_as_jinja_reads_them(tmp_path, before, after, reached):
    constants = {"on": True, "off": False}
    (tmp_path / "main").write_text(before + '{% include "part" %}' + after)
    (tmp_path / "part").write_text("PART")
    _, part = included_parts(tmp_path / "main", (tmp_path,))
    assert part.is_reached(constants) == reached
    assert ("PART" in environment((tmp_path,), "cuda").get_template("main").render(constants)) == reached


def test_flags_and_the_planners_version_count(monkeypatch):
    family = built_in("cuda_sm90")
    hashes = {hash_of(family)}
    monkeypatch.setattr(family, "planner_version", family.planner_version + 1)
    hashes.add(hash_of(family))
    monkeypatch.setattr(identity, "options", lambda family, arch: ["--use_fast_math"])
    hashes.add(hash_of(family))
    assert len(hashes) == 3
