"""Finding what would stop a repository from loading or answering, whoever wrote it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from headrace.builders.machine import compute_capability, installed_version
from headrace.builders.repository.reading import built_engine, config_paths, read_config
from headrace.builders.store import MANIFEST, Manifest, checksums
from headrace.builders.tensorrt.model_config import BACKEND, ENGINE_PARAMETER, REQUIRED_PARAMETERS
from headrace.core.contracts.model_config import ModelConfig, wire_datatype
from headrace.core.errors import SetupError
from headrace.scheduler.fleet.model_configs import callees, parameter

_PLACEHOLDER = re.compile(r"\$\{(\w+)\}")
_NEEDED = ("gpt_model_type", ENGINE_PARAMETER)


def find_problems(repository: Path, *, contents: bool = True) -> list[str]:
    """`contents` also compares every file with a built version's checksums."""
    problems, configs = [], {}
    paths = config_paths(repository)
    for path in paths:
        try:
            configs[path.parent.name] = _filled_config(path)
        except SetupError as error:
            problems.append(str(error))
    names = {path.parent.name for path in paths}
    for name, config in configs.items():
        found = [
            *_layout_problems(repository / name, config),
            *(
                f"it calls {each}, which is not here"
                for each in callees(config)
                if each not in names
            ),
            *_ensemble_problems(config, configs),
            *(_engine_problems(repository, config) if config.backend == BACKEND else ()),
        ]
        problems += [f"{name}: {problem}" for problem in found]
    if (repository.parent / MANIFEST).exists():
        problems += _manifest_problems(repository, Manifest.read(repository.parent), contents)
    return problems


def _filled_config(path: Path) -> ModelConfig:
    """NVIDIA's own guides leave optional parameters unfilled, and the backend ignores those."""
    text = re.sub(r"(?m)^\s*#.*", "", path.read_text("utf-8", errors="replace"))
    unfilled = _PLACEHOLDER.findall(re.sub(r'string_value:\s*"[^"]*"', "", text))
    if not unfilled:
        config = read_config(path)
        needed = _NEEDED if config.backend == BACKEND else ("tokenizer_dir",)
        unfilled = _PLACEHOLDER.findall("".join(parameter(config, key) for key in needed))
    if unfilled:
        raise SetupError(
            f"{path.parent.name}: unfilled placeholders: {', '.join(sorted(set(unfilled)))}"
        )
    return config


def _layout_problems(folder: Path, config: ModelConfig) -> Iterator[str]:
    if config.name not in ("", folder.name):
        yield f"its config is named {config.name}, which must be its folder's name"
    versions = [each for each in folder.iterdir() if each.name.isdigit()]
    if not versions:
        yield "it has no version folder, such as 1/"
    script = config.default_model_filename or "model.py"
    if config.backend == "python" and versions and not any((v / script).exists() for v in versions):
        yield f"it has no {script}"


def _ensemble_problems(ensemble: ModelConfig, configs: Mapping[str, ModelConfig]) -> Iterator[str]:
    steps = ensemble.ensemble_scheduling.step
    if not steps or any(step.model_name not in configs for step in steps):
        return
    made = {tensor.name: tensor.data_type for tensor in ensemble.input}
    used = [(tensor.name, tensor.data_type, "its outputs") for tensor in ensemble.output]
    for step in steps:
        model = configs[step.model_name]
        inputs = {tensor.name: tensor for tensor in model.input}
        outputs = {tensor.name: tensor for tensor in model.output}
        for kind, mapped, own in (
            ("input", step.input_map, inputs),
            ("output", step.output_map, outputs),
        ):
            yield from (
                f"{step.model_name} has no {kind} {n}" for n in sorted(mapped) if n not in own
            )
        for name, tensor in inputs.items():
            if name in step.input_map:
                used.append((step.input_map[name], tensor.data_type, step.model_name))
            elif not tensor.optional:
                yield f"nothing feeds the input {name} of {step.model_name}"
        made |= {step.output_map[n]: outputs[n].data_type for n in step.output_map if n in outputs}
    for name, data_type, user in used:
        if name not in made:
            yield f"nothing makes the tensor {name}, for {user}"
        elif made[name] != data_type:
            kinds = wire_datatype(made[name]), wire_datatype(data_type)
            yield f"the tensor {name} is {kinds[0]}, and must be {kinds[1]} for {user}"


def _engine_problems(repository: Path, config: ModelConfig) -> Iterator[str]:
    for key in (*_NEEDED, *REQUIRED_PARAMETERS):
        if key not in config.parameters:
            yield f"it lacks the parameter {key}"
    try:
        engine = built_engine(repository, config)
    except SetupError as error:
        yield str(error)
        return
    if (installed := installed_version("tensorrt_llm")) not in (None, engine.version):
        yield f"its engine is from TensorRT-LLM {engine.version}, and this machine has {installed}"
    chunked = parameter(config, "enable_chunked_context").lower() in ("true", "1")
    if engine.context_tokens > engine.max_batch_tokens and not (chunked and engine.paged_context):
        yield (
            f"it would refuse prompts above {engine.max_batch_tokens} tokens, in a context of "
            f"{engine.context_tokens}; it needs enable_chunked_context and paged context attention"
        )


def _manifest_problems(repository: Path, manifest: Manifest, contents: bool) -> Iterator[str]:
    built_for, here = manifest.compute_capability, compute_capability()
    if built_for and here and built_for != here:
        yield f"its engines are for compute capability {built_for}, and this GPU has {here}"
    found = checksums(repository) if contents else manifest.checksums
    for name, expected in manifest.checksums.items():
        if found.get(name) != expected:
            yield f"{name} {'has changed' if name in found else 'is missing'} since it was built"
