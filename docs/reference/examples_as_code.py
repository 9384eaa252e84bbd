"""A Griffe extension for mkdocs.yml. Griffe takes `>>>` for code only under the heading "Examples"."""

import griffe


class ExamplesAsCode(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
