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

# Shows only the last system turn, at the start.
LAST_SYSTEM = """\
{{ tools | tojson }}{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}\
{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"""

# Lists no tools, and adds a call's arguments to a string. `thinking` makes it begin a thought.
DEEPSEEK_V31 = """\
{% for m in messages %}[{{ m.role }}]{{ m.content }}\
{% if m.tool_calls %}<｜tool▁calls▁begin｜>{% for c in m.tool_calls %}\
{{ '<｜tool▁call▁begin｜>' + c.function.name + '<｜tool▁sep｜>' + c.function.arguments + '<｜tool▁call▁end｜>' }}\
{% endfor %}<｜tool▁calls▁end｜>{% endif %}{% endfor %}[assistant]{{ '<think>' if thinking else '</think>' }}"""

# The same with fences, but it writes the content of only the first turn that has calls.
DEEPSEEK_R1 = """\
{% set ns = namespace(called=false) %}{% for m in messages %}[{{ m.role }}]\
{% if not (m.tool_calls and ns.called) %}{{ m.content }}{% endif %}\
{% for c in m.tool_calls %}{% set ns.called = true %}\
{{ '<｜tool▁calls▁begin｜>' + c.function.name + '```json' + c.function.arguments }}{% endfor %}\
{% endfor %}[assistant]<think>"""

# Shows a call by its id alone.
KIMI = """\
{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.tool_call_id }} {{ m.content }}\
{% for c in m.tool_calls %}<|tool_calls_section_begin|>{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}
{% endfor %}"""

GLM = """\
{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\
{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}\
{% for key, value in c.function.arguments.items() %}<arg_key>{{ key }}={{ value }}{% endfor %}{% endfor %}
{% endfor %}[assistant]{% if enable_thinking is false %}<think></think>{% endif %}"""

# These say how to call and how to think, and show only each turn's role and content.
_GRANITE = """\
{% if tools %}Call with <|tool_call|>: {{ tools | tojson }}{% elif thinking %}THOUGHTS{% endif %}
{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"""
GRANITE_3_2 = _GRANITE.replace("THOUGHTS", "Here is my thought process: and then Here is my response:")
GRANITE_3_3 = _GRANITE.replace("THOUGHTS", "Use <think></think> and then <response></response>")

# Shows only a turn's first call, names a result after the latest call, and adds descriptions and defaults to strings.
CHANNELS = """\
{% set ns = namespace(called=none) %}Effort: {{ reasoning_effort or 'medium' }}\
{% for t in tools or [] %}{{ ' ' + t.function.name + ': ' + t.function.description }}\
{% for p in t.function.parameters.properties.values() if p.enum and p.default is defined %}\
{{ ' default ' + p.default }}{% endfor %}{% endfor %}
{% for m in messages %}
{% if m.tool_calls %}
{% if m.content and m.thinking %}{{ raise_exception('content or a thought') }}{% endif %}
{% set ns.called = m.tool_calls[0].function.name %}
{% if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>\
{% endif %}<|start|>assistant to={{ ns.called }}<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>\
{% elif m.role == 'tool' %}<|start|>{{ ns.called + '<|message|>' + m.content }}<|end|>\
{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>\
{% elif m.role == 'user' or loop.first %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"""
