"""The server's own options as flags."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

from absl import flags

from pagejax.runtime.cli import flag_kinds
from pagejax.runtime.cli.files import open_text
from pagejax.runtime.server.environment import API_KEY_VARIABLES
from pagejax.runtime.server.options import ServerOptions
from pagejax.runtime.text.chat_settings import CHOICES, ChatSettings
from pagejax.runtime.values import vllm_settings
from pagejax.runtime.values.generation_defaults import OVERRIDABLE
from pagejax.runtime.values.lora_request import LoRARequest
from pagejax.runtime.values.options import EngineOptions

_PLAIN: dict[str, tuple[type, str]] = {  # each is the field of its name
    "ssl_certfile": (str, "Serve HTTPS with this certificate, in PEM format."),
    "ssl_keyfile": (str, "Its private key, unless that is in the same file."),
    "ssl_ca_certs": (str, "The authorities of clients' certificates."),
    "ssl_cert_reqs": (int, "2 demands a client's certificate, and 1 checks one that is given."),
    "allow_credentials": (bool, "CORS: let browsers send cookies."),
    "min_priority": (int, "The most urgent priority that a client may claim. Lower is more urgent."),
    "api_server_count": (int, "Processes for text and HTTP, beside that of the step loop."),
    "max_waiting_requests": (int, "Sequences that may wait to start. The least urgent beyond get a 429."),
    "max_request_bytes": (int, "The largest request body."),
    "max_stored_response_bytes": (int, "Memory for previous_response_id. 0 stores nothing."),
    "metrics_prefix": (str, "Of the names in /metrics. vllm suits its dashboards and routers."),
    "log_interval_seconds": (float, "Between two log lines of throughput and load. 0 is off."),
    "shutdown_timeout_seconds": (float, "How long open requests may run on after SIGTERM."),
}
_OTHERS: dict[str, tuple[type, Any, str]] = {
    "root_path": (str, "", "The prefix under which a proxy offers the routes."),
    "disable_uvicorn_access_log": (bool, False, "Log no line for each request."),
    "generation_config": (
        str,
        "auto",
        "Whose sampling defaults: auto (the model's), vllm (none) or a folder.",
    ),
    "override_generation_config": (dict, None, 'JSON: defaults on top of those, such as {"top_p": 0.9}.'),
    "chat_template": (str, None, "A Jinja file, or the template itself, in place of the model's."),
    "default_chat_template_kwargs": (
        dict,
        None,
        "JSON: the template's variables, unless a request sets them.",
    ),
}
_LISTS = {
    "served_model_name": "The model's names in the API. Default: --model.",
    "allowed_origins": "CORS: the origins whose pages may call the server, or *. Default: none.",
    "allowed_methods": "CORS: their methods. Default: all.",
    "allowed_headers": "CORS: their headers. Default: all.",
    "disable_access_log_for_endpoints": "Routes to leave out of the log. Default: /health, /metrics, /load.",
}
_LEAST = dict.fromkeys(["api_server_count", "max_waiting_requests", "max_request_bytes"], 1)  # else 0
_LEAST["min_priority"] = 1 - 2**63


def define_server_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("host", "127.0.0.1", "The address to listen on.", flag_values=flag_values)
    flags.DEFINE_integer("port", 8000, "0 picks a free one.", 0, 65535, flag_values=flag_values)
    flags.DEFINE_string(
        "config", None, "A YAML file of flags. The command line wins.", flag_values=flag_values
    )
    variables = ", or else $".join(API_KEY_VARIABLES)
    text = f"One or more. They guard all but /health and /metrics. Default: ${variables}."
    flag_values["api_key"] = flag_kinds.WordsFlag("api_key", text, lambda key: [key])
    text = 'Adapters to serve as models: name=path, or JSON such as {"name": "sql", "path": "adapters/sql"}.'
    flag_values["lora_modules"] = flag_kinds.WordsFlag("lora_modules", text, lambda module: [module])
    for name, text in _LISTS.items():
        flag_values[name] = flag_kinds.WordsFlag(name, text, flag_kinds.as_words)
    for name, text in (
        ("tool_call_parser", "The format of the model's tool calls. auto reads it from the chat template."),
        ("chat_template_content_format", "Whether the template gets a message's content as a list of parts."),
    ):
        flags.DEFINE_enum(name, "auto", CHOICES[name], text, flag_values=flag_values)
    for name, (kind, text) in _PLAIN.items():
        default = getattr(ServerOptions, name)
        if kind in (int, float):
            definer = flags.DEFINE_integer if kind is int else flags.DEFINE_float
            definer(name, default, text, _LEAST.get(name, 0), flag_values=flag_values)
        else:
            flag_kinds.define(flag_values, name, kind, default, text)
    for name, (kind, default, text) in _OTHERS.items():
        flag_kinds.define(flag_values, name, kind, default, text)
    flags.DEFINE_alias("shutdown_timeout", "shutdown_timeout_seconds", flag_values=flag_values)
    flag_kinds.define_accepted(flag_values, vllm_settings.SERVER_ALREADY)


def server_options(flag_values: flags.FlagValues, engine: EngineOptions) -> ServerOptions:
    given = flag_values.flag_values_dict()
    for name in (name for name in vllm_settings.SERVER_ALREADY if given[name] is not None):
        vllm_settings.accept(name, given[name], vllm_settings.SERVER_ALREADY)
    _check(given, engine)
    lists = {name: given[name] for name in _LISTS if name.startswith("allowed") and given[name]}
    if (unlogged := given["disable_access_log_for_endpoints"]) is not None:
        lists["unlogged_routes"] = unlogged
    model_names = tuple(given["served_model_name"] or [engine.model])
    options = ServerOptions(
        model_names=model_names,
        lora_modules=_lora_modules(given["lora_modules"] or [], model_names),
        api_keys=given["api_key"] or (),
        chat=ChatSettings(
            tool_call_parser=given["tool_call_parser"],
            reasoning_parser=engine.reasoning_parser,
            chat_template=_chat_template(given["chat_template"]),
            chat_template_content_format=given["chat_template_content_format"],
            default_chat_template_kwargs=given["default_chat_template_kwargs"] or {},
        ),
        generation_config=_generation_config(given["generation_config"]),
        override_generation_config=given["override_generation_config"] or {},
        root_path=f"/{given['root_path'].strip('/')}".rstrip("/"),
        access_log=not given["disable_uvicorn_access_log"],
        **{name: given[name] for name in _PLAIN},
        **lists,
    )
    return dataclasses.replace(
        options,
        metrics_prefix=options.metrics_prefix.removesuffix(":"),
        log_interval_seconds=0 if given["disable_log_stats"] else options.log_interval_seconds,
    )


def _check(given: dict[str, Any], engine: EngineOptions) -> None:
    needs = dict.fromkeys(["ssl_keyfile", "ssl_ca_certs"], "ssl_certfile") | {"ssl_cert_reqs": "ssl_ca_certs"}
    needs |= dict.fromkeys(["allowed_methods", "allowed_headers", "allow_credentials"], "allowed_origins")
    needs |= {"lora_modules": "enable_lora", "enable_lora": "lora_modules"}
    for name, needed in needs.items():
        if given[name] and not given[needed]:
            raise ValueError(f"--{name} has no effect without --{needed}.")
    for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
        if given[name] is not None and not os.path.isfile(
            given[name]
        ):  # an empty one must not mean plain HTTP
            raise ValueError(f"--{name}: there is no file {given[name]!r:.200}.")
    if given["ssl_cert_reqs"] > 2 or (given["ssl_ca_certs"] and not given["ssl_cert_reqs"]):
        raise ValueError("With --ssl_ca_certs, --ssl_cert_reqs must be 2 (demand a certificate) or 1.")
    if not re.fullmatch(r"[A-Za-z_]\w*:?", given["metrics_prefix"], re.ASCII):
        raise ValueError("--metrics_prefix takes letters, digits and underscores, such as vllm.")
    if given["min_priority"] is not None and engine.scheduling_policy == "deadline":
        raise ValueError("--min_priority has no effect with --scheduling_policy=deadline.")
    if unknown := sorted((given["override_generation_config"] or {}).keys() - set(OVERRIDABLE)):
        raise ValueError(f"--override_generation_config takes {', '.join(OVERRIDABLE)}; not {unknown[0]}.")
    if engine.skip_tokenizer_init and (given["chat_template"] or given["default_chat_template_kwargs"]):
        raise ValueError("A chat template needs a tokenizer, and --skip_tokenizer_init is set.")


def _lora_modules(words: list[str], model_names: tuple[str, ...]) -> list[LoRARequest]:
    adapters: list[LoRARequest] = []
    for word in words:
        try:
            is_json = word.lstrip().startswith("{")
            fields = (
                json.loads(word) if is_json else dict(zip(("name", "path"), word.split("=", 1), strict=True))
            )
            name, path, parent = fields.pop("name"), fields.pop("path"), fields.pop("base_model_name", None)
            if fields or not (name and path) or not isinstance(parent, str | None):
                raise ValueError
            adapter = LoRARequest(name, len(adapters) + 1, path, parent)
        except (ValueError, KeyError):
            raise ValueError(
                "--lora_modules takes name=path, or JSON with name, path and perhaps base_model_name, with "
                f"spaces between them; got {word!r:.200}."
            ) from None
        if name in (*model_names, *(each.lora_name for each in adapters)):
            raise ValueError(f"--lora_modules: two models have the name {name!r:.200}.")
        adapters.append(adapter)
    return adapters


def _generation_config(name: str) -> dict[str, Any] | None:
    if name in ("auto", "vllm"):
        return None if name == "auto" else {}
    path = Path(name).expanduser()
    try:
        return dict(json.loads((path / "generation_config.json" if path.is_dir() else path).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        message = f"--generation_config is auto, vllm or a folder with a generation_config.json: {error}"
        raise ValueError(message) from None


def _chat_template(given: str | None) -> str | None:
    if given is None:
        return None
    from pagejax.runtime.text.conversation import parse_template  # late, so that --help need not wait for it

    try:
        if "{" not in given:
            with open_text(os.path.expanduser(given)) as file:
                given = file.read()
        parse_template(given)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"--chat_template must be a Jinja template, or a file that holds one: {error}"
        ) from None
    if not re.search(r"\{[{%].*\bmessages\b", given, re.DOTALL) or given.lstrip().startswith('{"'):
        raise ValueError("--chat_template must be a Jinja template that reads `messages`, and not JSON.")
    return given
