"""An OpenAPI document as lines. They name a field by its path, so a class may be renamed."""

NEEDS = " needs "


def needs(subject, names):
    return f"{subject}{NEEDS}{' '.join(sorted(names)) or 'nothing'}"


def document_lines(document):
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield from _operation(f"{method.upper()} {path}", operation, document)


def _operation(call, operation, document):
    yield call
    query = [one for one in operation.get("parameters", []) if one["in"] != "path"]
    body = operation.get("requestBody", {})
    required = [one["name"] for one in query if one.get("required")]
    if body.get("required"):
        required.append("body")
    yield needs(call, required)
    for one in query:
        yield from _value(f"{call} ?{one['name']}", [one["schema"]], document, is_input=True)
    for kind, content in body.get("content", {}).items():
        name = "body" if kind == "application/json" else "form"
        yield from _value(f"{call} {name}", [content["schema"]], document, is_input=True)
    for status, response in operation["responses"].items():
        for content in response.get("content", {}).values():
            yield from _value(
                f"{call} {status}", [content.get("schema", {})], document, is_input=False
            )


def _value(path, schemas, document, is_input, within=()):
    """The lines of the value at a path, which has one of `schemas`. `within` stops recursion."""
    forms = [form for schema in schemas for form in _forms(schema, document)]
    forms = [form for form in forms if not any(form is outer for outer in within)]
    within = (*within, *forms)
    fields = {}
    items = []
    for form in forms:
        values = [form["const"]] if "const" in form else form.get("enum", [])
        yield from [f"{path} = {value}" for value in values]
        if not values:
            yield f"{path}: {form.get('type', 'any')}"
        for name, schema in form.get("properties", {}).items():
            fields.setdefault(name, []).append(schema)
        if form.get("items"):
            items.append(form["items"])
        if is_input and "properties" in form:
            yield needs(path + _tag(form), form.get("required", []))
    for name, alternatives in fields.items():
        yield from _value(f"{path}.{name}", alternatives, document, is_input, within)
    if items:
        yield from _value(f"{path}[]", items, document, is_input, within)


def _forms(schema, document):
    """The alternatives of a schema, with references and unions resolved."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return _forms(document["components"]["schemas"].get(name, {}), document)
    branches = schema.get("anyOf") or schema.get("oneOf") or []
    return [form for branch in branches for form in _forms(branch, document)] or [schema]


def _tag(form):
    """The `type` constant that tells an object from its alternatives, if it has one."""
    kind = form["properties"].get("type", {})
    return f"({kind['const']})" if "const" in kind else ""
