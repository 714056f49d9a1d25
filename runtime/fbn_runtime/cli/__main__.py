from fbn_runtime.cli import main

main(prog_name="fbn-edge")
