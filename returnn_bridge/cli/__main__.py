"""``python -m returnn_bridge.cli``, which is also how ``torchrun -m`` starts the command."""

from returnn_bridge.cli.main import main

if __name__ == "__main__":
    main(prog_name="returnn-bridge")
