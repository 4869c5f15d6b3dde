"""Chat templates, each with the habits of a line of published ones."""

# Shows everything. It keeps a thought only in the final turn, and `opens` makes it begin the next one.
AGENT = """\
{% if tools %}<s>tools: {{ tools | tojson }}</s>{% endif %}
{% for m in messages %}<s>{{ m.role }}: \
{% if m.reasoning_content and (loop.last or keeps_thoughts) %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ m.content | trim }}\
{% for c in m.tool_calls %}<tool_call>{{ c.id }} {{ c.function | tojson }}</tool_call>{% endfor %}
{% if m.tool_call_id %} for {{ m.tool_call_id }}{% endif %}</s>{% endfor %}
{% if add_generation_prompt %}<s>assistant: \
{% if opens %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

_ALTERNATE = """\
{% set ns = namespace(user=true) %}
{% for m in turns if m.role != 'tool' and not m.tool_calls %}
{% if m.role != ('user' if ns.user else 'assistant') %}{{ raise_exception('roles must alternate') }}{% endif %}
{% set ns.user = not ns.user %}
{% endfor %}
"""

# No system role, no tools, and the user and the assistant in turn.
ALTERNATING = (
    "{% set turns = messages %}" + _ALTERNATE + "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)

# One system turn, roles in turn, ids of nine characters, arguments that are objects, and described tools.
STRICT = (
    "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}"
    + _ALTERNATE
    + """\
{% for t in tools or [] %}[TOOL]{{ t.function.name + ': ' + t.function.description }}{% endfor %}
{% for m in messages %}[{{ m.role }}]{{ m.content }}\
{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] * (m.role == 'tool') %}
{% if id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}#{{ id }}{% endfor %}
{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}\
{% for key, value in c.function.arguments | items %} {{ key }}={{ value }}{% endfor %}{% endfor %}
{% endfor %}"""
)

# Refuses two calls in one turn.
ONE_CALL = """\
{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\
{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}{% endfor %}"""

# Lists tools, but leaves out calls and any later system turn without a word.
FORGETFUL = """\
{{ tools | tojson }}{% for m in messages %}
{% if loop.first or m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"""
