from dab_mm.cli import main

main()
