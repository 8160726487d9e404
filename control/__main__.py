from headrace.control.cli.main import main

main(prog_name="headrace")
