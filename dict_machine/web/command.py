"""The `web` command. The rest of the page is loaded only when it runs."""

from dict_machine.commands.decide import BY_OPTION
from dict_machine.commands.options import Family, option
from dict_machine.commands.serve import port_option
from dict_machine.serving.describe import Agent
from ledger import Ledger, Options

WEB_COMMANDS = Family()
WEB_PORT_OPTION = option("--port", type=port_option, default=0, help="default: any free one")


@WEB_COMMANDS.add("web", WEB_PORT_OPTION, BY_OPTION)
def web_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Serve a page on which to watch sessions, and to approve, reject and settle."""
    from dict_machine.web.server import serve_page

    serve_page(agent, ledger, options)
