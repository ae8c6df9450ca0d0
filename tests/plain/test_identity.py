"""What counts towards a kernel's hash, and what does not."""

import shutil

import pytest

from tunekit.kernels.build import identity
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import built_in
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem

PROBLEM, TARGET = Problem.of(seq=1024, dim=64), for_arch("sm_90")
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


def hash_of(family):
    return Variant(family, PROBLEM.spec, family.default(PROBLEM, TARGET), TARGET).source_hash


@pytest.mark.parametrize(("name", "comment", "code"), [("cuda_sm90", "// why", "int x;"), ("triton", "# why", "x = 1")])
def test_an_included_part_counts_and_a_comment_in_it_does_not(tmp_path, name, comment, code):
    original = built_in(name)

    def hash_with(line, folder):
        shutil.copytree(original.template.parent, folder)
        for part in (folder / "parts").glob("*.*"):
            part.write_text(f"{part.read_text()}\n{line}\n")
        family = type(original)()
        family.template = folder / original.template.name
        return hash_of(family)

    assert hash_with(comment, tmp_path / "comment") == hash_of(original) != hash_with(code, tmp_path / "code")


def test_flags_and_the_planners_version_count(monkeypatch):
    family = built_in("cuda_sm90")
    hashes = {hash_of(family)}
    monkeypatch.setattr(family, "planner_version", family.planner_version + 1)
    hashes.add(hash_of(family))
    monkeypatch.setattr(identity, "options", lambda family, arch: ["--use_fast_math"])
    hashes.add(hash_of(family))
    assert len(hashes) == 3
