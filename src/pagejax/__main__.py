from pagejax.runtime.cli.main import main

main()
