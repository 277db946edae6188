"""LiteLLM's proxy with its defaults: one process, no database, on loopback, and offline."""

import json
import secrets
import subprocess
import sys
from pathlib import Path

import platformdirs
from _callers import Target
from _stack import MODEL, Parts, free_port

VERSION = "1.108.22"

# Without the first five it fetches tables at every start. Look for new ones when VERSION changes.
_OFFLINE = {
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_TELEMETRY_DISABLED": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it reads any .env above its folder
    "HF_HUB_OFFLINE": "1",
}


def environment() -> Path:
    """Return a virtual environment with LiteLLM in the user's cache, and create it if need be."""
    folder = platformdirs.user_cache_path("piecework", appauthor=False) / f"litellm-{VERSION}"
    if not (installed := folder / "installed").exists():
        print(f"Installing LiteLLM {VERSION} into {folder}, once.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        pip = (folder / "bin/python", "-m", "pip", "install", "--quiet")
        subprocess.run([*pip, f"litellm[proxy]=={VERSION}"], check=True)
        installed.touch()
    return folder


async def start(parts: Parts, folder: Path, model_url: str) -> Target:
    if not any(folder.glob(f"lib/*/site-packages/litellm-{VERSION}.dist-info")):
        sys.exit(f"{folder} does not have LiteLLM {VERSION}, the one that this can keep offline.")
    target, config = Target(free_port(), f"sk-{secrets.token_hex()}"), parts.folder / "litellm.yaml"
    model = {"model": f"openai/{MODEL}", "api_base": model_url, "api_key": "none"}
    config.write_text(json.dumps({"model_list": [{"model_name": MODEL, "litellm_params": model}]}))
    # Nothing is inherited, so that no variable gives it a database or a service to report to.
    variables = _OFFLINE | {"HOME": parts.folder, "LITELLM_MASTER_KEY": target.key}
    await parts.start(
        "LiteLLM",
        *("env", "-i", *(f"{name}={value}" for name, value in variables.items())),
        *(folder / "bin/litellm", "--config", config, "--host", "127.0.0.1", "--port", target.port),
        ready="Uvicorn running on",
    )
    return target
