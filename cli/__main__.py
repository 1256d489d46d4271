from dprep.cli.main import main

main()
