"""A variant's source text."""

from functools import cache
from pathlib import Path

import jinja2

from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.family import Variant


def render(variant: Variant) -> str:
    family = variant.family
    try:
        template = environment(family.template_folders, family.language).get_template(family.template.name)
        return template.render(variant.constants)
    except jinja2.TemplateError as error:
        raise BuildError(f"{family.template} does not render: {error}") from error


@cache
def environment(folders: tuple[Path, ...], language: str) -> jinja2.Environment:
    def spell(value: object) -> object:
        return str(value).lower() if language == "cuda" and isinstance(value, bool) else value

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders),
        undefined=jinja2.StrictUndefined,
        finalize=spell,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
