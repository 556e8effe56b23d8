from mcp_switchyard.cli import main

main()
