"""Puts what llguidance lacks in terms of what it has, and leaves out or refuses the rest."""

from pdspec.text.schemas import combinations, containers, scalars, unions, width
from pdspec.text.schemas.document import Document, compile_problem
from pdspec.text.schemas.spelling import respell
from pdspec.text.schemas.tree import COMBINERS, Node, replace


def rewrite(document: Document) -> None:
    """A schema that llguidance takes as it is stays so, and keeps its tokens."""
    if not width.too_wide(document.root, document.definitions) and not compile_problem(document.schema()):
        return
    for node, where in document.nodes():
        respell(node, where)
    for node, where in document.nodes():
        combinations.rewrite_conditions(document, node, where)
        combinations.rewrite_one_of(document, node)
        containers.rewrite_unique_items(document, node, where)
        containers.rewrite_property_names(document, node, where)
        containers.rewrite_object(document, node, where)
        scalars.rewrite_format(document, node, where)
        scalars.rewrite_string(document, node, where)
        scalars.rewrite_number(document, node, where)
    combinations.inline_impossible_definitions(document)
    while place := width.too_wide(document.root, document.definitions):
        _simplify_wide(document, place)
    if compile_problem(document.schema()):
        combinations.loosen_intersections(document)


def _simplify_wide(document: Document, place: width.Place) -> None:
    """One object keeps its required properties. A union keeps only its types."""
    is_union = len(place.nodes) > 1
    culprits = place.schemas if is_union else place.nodes
    where = next(where for node, where in document.nodes() if node is culprits[0])
    keyword = next((name for name in (*COMBINERS, "enum") if name in culprits[0]), "properties")
    document.give_up(keyword, where, width.PROBLEM)
    for node in culprits:
        options = unions.alternatives(document.definitions, node)
        types = sorted({name for option in options for name in unions.types(option)})
        loose: Node = {"type": types[0] if len(types) == 1 else types}
        if not is_union and "properties" in node and "required" in node:
            listed = node["properties"]
            loose["properties"] = {name: listed[name] for name in listed if name in node["required"]}
            loose["required"] = node["required"]
        replace(node, loose if len(culprits) == 1 else {})  # many bare objects would be too wide again
