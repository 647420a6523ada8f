from daskstack.cli import main

main()
