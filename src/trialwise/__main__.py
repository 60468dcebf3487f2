from trialwise.cli import main

main()
