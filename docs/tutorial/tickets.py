"""The tutorial in Python. Run it in the folder that holds tickets.yaml."""

from posttrain import api

recipe = api.load("tickets.yaml")
print(api.plan(recipe))

run = api.run(recipe)
print(run.scores())
print(run.metrics("sft").column("loss"))
print(api.Table(row for row in run.replies("sft", "routing") if not row["score"]))
print(run.chat("I cannot sign in to the portal."))

# With a second task, the gate sees what the model has forgotten.
guarded = recipe.change({"eval.tasks.needle": {"lengths": [128], "limit": 16}})
try:
    run = api.run(guarded)
except api.GateError as error:
    print(error)
    run = api.run(guarded, override="sft", reason="It only routes tickets")

print(run)
print(run.export("ticket-router"))
