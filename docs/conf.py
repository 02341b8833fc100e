"""The site. Its source is the whole checkout, so that one link works here and in the repository."""

project = "gradfit"
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*", "tutorials/README.md", "tutorials/notebooks/*.ipynb"]
exclude_patterns = ["build", ".*"]

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "force"
nb_execution_timeout = 300
nb_execution_raise_on_error = True

default_role = "code"
autodoc_default_options = {"members": True, "exclude-members": "set_fit_request, set_score_request"}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"

html_theme = "sphinx_book_theme"
html_title = project
