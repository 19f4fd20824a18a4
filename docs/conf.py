project = "octl"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
html_theme_options = {
    "page_width": "1240px",
    "body_max_width": "none",
    "code_font_size": "0.8em",
    "description": "Optimal control, compared.",
}


def as_written(app, what, name, thing, options, lines):
    """Docstrings hold equations and tables laid out as plain text, so show them verbatim."""
    if any(lines):
        lines[:] = [".. code-block:: text", "", *(f"   {line}" for line in lines), ""]


def setup(app):
    app.connect("autodoc-process-docstring", as_written)
