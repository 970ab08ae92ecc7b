"""Tables in and out: a help desk's export becomes records, and rows become text, CSV or JSON.

    for record in Table("tickets.csv"):
        print(record.place, record.text("id"), record.text("subject"))

Trouble with a file is a ValueError that names the place and the cause.

Part of coffee-agents. SPDX-License-Identifier: Apache-2.0
"""

from dict_machine.tables.cells import DATE_ORDERS, is_earlier, plain_text, time_in
from dict_machine.tables.records import Record
from dict_machine.tables.show import show_rows, show_totals
from dict_machine.tables.table import Table

__all__ = [
    "DATE_ORDERS",
    "Record",
    "Table",
    "is_earlier",
    "plain_text",
    "show_rows",
    "show_totals",
    "time_in",
]
