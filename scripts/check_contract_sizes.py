"""Print the size of each compiled contract, and fail if a chain would refuse to deploy one."""

import sys

from compile_contracts import compile_source, contract_paths

MAX_RUNTIME_BYTES = 24_576  # EIP-170
MAX_INIT_BYTES = 49_152  # EIP-3860


def main() -> int:
    print(f"{'contract':<20}{'runtime':>9}{'spare':>9}{'init code':>11}{'spare':>9}")
    oversized = []
    for path in contract_paths():
        compiled = compile_source(path)
        # Deployment appends the immutables to the runtime code, and the arguments to the init code.
        runtime = len(compiled.bytecode_runtime) + compiled.global_ctx.immutable_section_bytes
        constructor = compiled.global_ctx.init_function
        arguments = constructor.arguments if constructor else []
        # Whoever passes an array chooses its length, so only its offset counts.
        init = len(compiled.bytecode) + sum(
            each.typ.abi_type.embedded_static_size() for each in arguments
        )
        print(
            f"{path.stem:<20}{runtime:>9,}{MAX_RUNTIME_BYTES - runtime:>9,}"
            f"{init:>11,}{MAX_INIT_BYTES - init:>9,}"
        )
        if runtime > MAX_RUNTIME_BYTES or init > MAX_INIT_BYTES:
            oversized.append(path.stem)
    if oversized:
        print(f"Too large to deploy: {', '.join(oversized)}.", file=sys.stderr)
    return 1 if oversized else 0


if __name__ == "__main__":
    sys.exit(main())
