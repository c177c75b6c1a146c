"""What the installed package tells other tools about itself."""

from importlib import metadata, resources

import fastbackend


def test_version_is_the_distributions():
    assert fastbackend.__version__ == metadata.version("fastbackend")


def test_type_checkers_may_read_the_annotations():
    assert (resources.files("fastbackend") / "py.typed").is_file()
