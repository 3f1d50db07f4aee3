"""Prints the name of the plan `team`. Run it as: python show_plan.py http://127.0.0.1:8080"""

import sys

from snapsync import Client

with Client([sys.argv[1]], name="example") as client:
    plans = client.dataset("plans")
    print(plans["team"]["name"])
