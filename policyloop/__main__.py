from policyloop.cli import main

main(prog_name="policyloop")
