"""What keeps the source easy to find one's way in."""

import ast
import collections
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "services" / "tensoryard"
FILES = [path for path in sorted(PACKAGE.rglob("*.py")) if PACKAGE / "api" not in path.parents]
MOST_FILES = 14


def classes():
    for path in FILES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                yield f"{path.relative_to(PACKAGE)}:{node.lineno}", node


def test_every_class_and_module_has_a_docstring():
    modules = [(str(path), ast.parse(path.read_text())) for path in FILES]
    assert [place for place, node in (*classes(), *modules) if not ast.get_docstring(node)] == []


def test_no_two_classes_share_a_name():
    places = collections.defaultdict(list)
    for place, node in classes():
        places[node.name.lstrip("_")].append(place)
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def test_a_folder_has_about_a_dozen_files_at_most():
    counts = collections.Counter(path.parent for path in FILES if path.name != "__init__.py")
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}
