"""The step history: what each rank was doing, and how a crash or a hang becomes an incident.

ring      the last steps of one rank, in a mapped file
folder    an engine's private folder: its ranks' rings, and what is known of their ends
recorder  a rank's side: it writes the ring, and leaves word of what ends it
member    any process of the engine: it watches for hangs, and settles the folder at the end
explain   from what the folder holds to an incident
settle    writes that incident, once, also for an engine that was killed whole
"""
