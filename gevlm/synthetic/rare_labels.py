"""Labels that are rare in homes and offices. Training uses them as absent objects and as unseen labels."""

_RARE_LABELS_TEXT = """
air compressor, altar, amplifier, antenna, anvil, aquarium, autoclave, ball, balloon, band saw, banjo, banner
barbecue, barrel, barrier, basket, battery, beaker, beehive, birdcage, blender, boat, boiler, bollard, booth, bowl
broom, bucket, bus, cable reel, cage, camera, candle, cannon, canoe, car, cart, cash register, cat, cello, centrifuge
chandelier, charger, charging station, chimney, column, cone, control panel, cooler, crane, crib, cylinder
defibrillator, dog, drill press, drone, drum, duct, dumbbell, easel, elephant, elevator, engine, escalator, excavator
fan, fence, fire extinguisher, fire hydrant, fireplace, fish tank, flag, fountain, freezer, fuel pump, furnace
fuse box, gate, generator, globe, gong, grill, grinder, guitar, gurney, hammock, harp, hat, hay bale, helmet, hoist
hopper, horse, hose, incubator, ironing board, jukebox, kayak, kettle, kiln, kiosk, ladder, lantern, lathe
lawn mower, lectern, locker, loom, mailbox, mannequin, microscope, milling machine, mixer, mop, motor, motorcycle
oscilloscope, oxygen tank, parcel, pedestal, person, piano, pillar, pipe, planter, plotter, podium, projector, pump
railing, ramp, robot, robot arm, rock, router, sack, safe, sandbag, scaffold, scale, scanner, scooter, sculpture
sensor, server, sewing machine, shovel, shredder, sign, silo, skateboard, sled, slide, speaker, spool, stairs, statue
stretcher, stroller, surfboard, swing, tank, telescope, tent, tire, toaster, toolbox, tractor, trailer, trampoline
transformer, treadmill, tree, tripod, trolley, trophy, truck, turbine, turnstile, umbrella, urn, vacuum cleaner
valve, van, vase, vat, vending machine, vent, ventilator, violin, vise, wagon, water cooler, welder, wheelbarrow
wheelchair, winch, workbench
"""
RARE_LABELS = tuple(_RARE_LABELS_TEXT.strip().replace("\n", ", ").split(", "))
