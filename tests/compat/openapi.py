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
    yield needs(call, required + ["body"] * body.get("required", False))
    for one in query:
        yield from _value(f"{call} ?{one['name']}", [one["schema"]], document, True)
    for kind, content in body.get("content", {}).items():
        name = "body" if kind == "application/json" else "form"
        yield from _value(f"{call} {name}", [content["schema"]], document, True)
    for status, response in operation["responses"].items():
        for content in response.get("content", {}).values():
            yield from _value(f"{call} {status}", [content.get("schema", {})], document, False)


def _value(place, schemas, document, is_input, within=()):
    """`schemas` are alternatives."""
    forms = [form for schema in schemas for form in _forms(schema, document)]
    forms = [form for form in forms if not any(form is outer for outer in within)]
    within, fields, items = (*within, *forms), {}, []
    for form in forms:
        values = [form["const"]] if "const" in form else form.get("enum", [])
        yield from [f"{place} = {value}" for value in values]
        yield from [f"{place}: {form.get('type', 'any')}"] * (not values)
        for name, schema in form.get("properties", {}).items():
            fields.setdefault(name, []).append(schema)
        items += [form["items"]] if form.get("items") else []
        if is_input and "properties" in form:
            yield needs(place + _tag(form), form.get("required", []))
    for name, alternatives in fields.items():
        yield from _value(f"{place}.{name}", alternatives, document, is_input, within)
    if items:
        yield from _value(f"{place}[]", items, document, is_input, within)


def _forms(schema, document):
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return _forms(document["components"]["schemas"].get(name, {}), document)
    branches = schema.get("anyOf") or schema.get("oneOf") or []
    return [form for branch in branches for form in _forms(branch, document)] or [schema]


def _tag(form):
    """Tells an object from its alternatives."""
    kind = form["properties"].get("type", {})
    return f"({kind['const']})" if "const" in kind else ""
