"""How the commands print the admin API's replies."""

from appliance.cli.output import print_fields


def printed_lines(capsys, fields):
    print_fields(fields, as_json=False)
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_counts_have_separators_and_identifiers_do_not(capsys):
    fields = {"kv_tokens_total": 39870, "data_port": 39870, "pid": 39870}
    assert printed_lines(capsys, fields) == [
        "kv tokens total 39,870",
        "data port 39870",
        "pid 39870",
    ]


def test_a_nested_object_has_a_line_for_each_field(capsys):
    fields = {"memory": {"weights": 1024, "gpu_total": None, "[red]name": "[red]value"}}
    assert printed_lines(capsys, fields) == [
        "memory weights 1,024",
        "memory gpu total -",
        "memory [red]name [red]value",
    ]


def test_control_codes_never_reach_the_terminal(capsys):
    fields = {"nested": {"a\x1b[2J": "b\x1b[2J"}, "names": ["c\x1b[2J"]}
    lines = printed_lines(capsys, fields)
    assert len(lines) == 2
    assert "\x1b" not in "".join(lines)
    assert "".join(lines).count("\\x1b[2J") == 3
