import pytest

from moorage.objects.patterns import compile_pattern


@pytest.mark.parametrize(
    ("pattern", "name", "matches"),
    [
        ("ev", "devs", True),
        (r"^[[:alpha:]]+\z", "sue", True),
        (r"^\p{Greek}+$", "λόγος", True),
        (r"^\w+$", "zoë", False),
        (r"^\Qa.b\E$", "a-b", False),
        ("^kube-system$", "kube-system\n", False),
        ("^(a+)+$", "a" * 200 + "!", False),  # would never end, were it to backtrack
        ("^a", "a\ud800", True),
    ],
)
def test_an_expression_means_what_it_does_in_go(pattern, name, matches):
    assert compile_pattern(pattern).search(name) is matches


@pytest.mark.parametrize("pattern", ["a[", "(?!a)", r"(a)\1", r"\pL{1000}"])
def test_what_re2_refuses_is_refused_and_not_logged(pattern, capfd):
    with pytest.raises(ValueError, match="is not a regular expression"):
        compile_pattern(pattern)
    assert capfd.readouterr().err == ""
