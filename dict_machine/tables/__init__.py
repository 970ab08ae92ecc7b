"""Tables in and out: CSV or JSON becomes records, and rows become text, CSV, JSON or Markdown.

    layout = Layout({"id": ("order id", "id"), "item": ("item", "product")})
    for record in Table("orders.csv", layout):
        print(record.place, record.text("id"), record.text("item"))

A file's bytes are held once, and its records are made one at a time. Trouble with a file is a
ValueError that names the place and the cause.

Part of coffee-agents. SPDX-License-Identifier: Apache-2.0
"""

from dict_machine.tables.cells import DATE_ORDERS, is_earlier, plain_text, time_in
from dict_machine.tables.records import Layout, Record
from dict_machine.tables.show import show_rows, show_totals
from dict_machine.tables.table import Table

__all__ = [
    "DATE_ORDERS",
    "Layout",
    "Record",
    "Table",
    "is_earlier",
    "plain_text",
    "show_rows",
    "show_totals",
    "time_in",
]
