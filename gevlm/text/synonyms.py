"""Synonyms and aliases of object labels.

Their content and order are inputs of saved models and of the seeded text generators.
"""

# Each line has a ScanNet label, which most training data uses, and its exact synonyms.
_SYNONYMS = """
armchair: arm chair, easy chair, club chair, recliner, lounger, wing chair, lounge seat
backpack: rucksack, knapsack, back pack, book bag, bookbag, daypack, school bag, schoolbag
bag: sack, tote, tote bag, handbag, pouch, satchel, carrier bag
basket: hamper basket, pannier, wicker basket
bathroom stall: toilet stall, cubicle, toilet cubicle, restroom stall
bathroom vanity: vanity, vanity unit, washstand, sink cabinet
bathtub: tub, bath, bath tub
bed: bedstead, cot, bunk, berth, double bed, single bed
bench: pew, long seat
bicycle: bike, cycle, pushbike
blackboard: chalkboard, chalk board
blanket: throw, quilt, comforter, duvet, bedspread, cover, coverlet
blinds: window blinds, shades, window shades, shutters, venetian blinds
book: volume, tome, novel, paperback, hardback, textbook
books: volumes, tomes, novels, row of books
bookshelf: bookcase, book case, book shelf, bookshelves, bookrack, book rack
bottle: flask, flagon, canteen
box: carton, cardboard box, packing case, package, parcel
bucket: pail
bulletin board: notice board, noticeboard, cork board, corkboard, pinboard, pin board
cabinet: cupboard, storage cabinet, storage unit, sideboard, credenza, hutch, storage
cabinets: cupboards, storage units
cart: trolley, handcart
chair: seat, side chair, dining chair, kitchen chair, seating
clock: timepiece, wall clock
clothes: garments, garment, apparel, attire
coffee maker: coffee machine, coffeemaker, espresso machine, percolator
coffee table: low table, cocktail table, centre table, center table, sofa table, tea table
computer tower: pc, desktop, desktop computer, pc tower, computer case, system unit
copier: photocopier, copy machine, xerox machine
couch: sofa, settee, loveseat, love seat, davenport, divan, sectional, lounge, chesterfield
counter: countertop, counter top, worktop, work surface
cup: beaker, tumbler, teacup
curtain: drape, drapes, drapery, curtains
desk: writing desk, work desk, office desk, computer desk, workstation, writing table, work table, study table
dining table: dinner table, kitchen table
dishwasher: dish washer, dishwashing machine
door: doorway, entrance, entry, entryway, portal, screen door
doors: doorways, double doors, double door
dresser: chest of drawers, bureau, drawers, drawer unit, commode chest, tallboy
end table: side table, occasional table, accent table, lamp table
fan: ventilator, electric fan
file cabinet: filing cabinet, file drawers, filing drawers
floor: flooring, ground
jacket: blazer, anorak, parka
keyboard: keypad, computer keyboard
kitchen cabinet: kitchen cupboard, kitchen unit
kitchen cabinets: kitchen cupboards, kitchen units
kitchen counter: kitchen worktop, kitchen countertop
lamp: light fixture, luminaire, lantern, light source, reading light
laptop: notebook computer, portable computer, laptop computer
laundry hamper: clothes hamper, laundry bin
microwave: microwave oven, micro wave oven, micro-wave oven
mini fridge: small fridge, mini refrigerator, minibar, bar fridge
mirror: looking glass
monitor: screen, display, computer monitor, computer screen, computer display, lcd, crt screen, display screen
nightstand: night stand, bedside table, night table, bedside cabinet, bedside stand
office chair: desk chair, swivel chair, task chair, computer chair, rolling chair
ottoman: footstool, foot stool, footrest, pouf, pouffe, hassock
picture: painting, photo, photograph, artwork, art, wall art, picture frame, print, portrait, image, drawing, canvas
pillow: cushion, bolster, throw pillow, headrest
plant: potted plant, pot plant, houseplant, house plant, plants, flowerpot, flower pot, greenery
printer: laser printer, office printer, printing machine
radiator: heater, heating unit, convector
recycling bin: recycle bin, recycling can, recycling container, recycling box
refrigerator: fridge, icebox, ice box, fridge freezer
rug: carpet, area rug, floor mat
shelf: shelves, shelving, shelving unit, shelf unit, storage rack
shoes: footwear, sneakers, trainers, boots
shower curtain: bath curtain, shower drape
sink: basin, washbasin, wash basin, washbowl, hand basin
stairs: staircase, steps, stairway, stairwell
stool: bar stool, barstool, tabouret
stove: cooker, range, cooktop, hob, stovetop, kitchen stove
suitcase: luggage, baggage, travel case, valise, travel bag
table: worktable, tabletop
telephone: phone, landline, handset, desk phone
toilet: commode, loo, lavatory, wc, water closet, toilet bowl, latrine
toilet paper: toilet roll, toilet tissue, loo roll, bathroom tissue, bath tissue
towel: bath towel, washcloth, flannel, bath sheet
trash can: bin, garbage can, garbage bin, trash bin, trashcan, waste bin, wastebasket, waste basket, rubbish bin
trash can: dustbin, refuse bin, litter bin, wastepaper basket, ashcan, waste container, garbage, trash
tv: television, television set, tv set, telly, television receiver, flat screen, tv screen, tv monitor
tv stand: tv cabinet, tv unit, media console, entertainment center, television stand
wall: partition wall
wardrobe closet: armoire, clothes closet
washing machine: washer, laundry machine, clothes washer
whiteboard: white board, dry erase board, dry-erase board, marker board, markerboard
window: windowpane, window pane, pane, casement, glazing
"""
CANONICAL_LABELS = {
    synonym: label
    for label, synonyms in (line.split(": ") for line in _SYNONYMS.strip().splitlines())
    for synonym in synonyms.split(", ")
}

# Each line has a label and other names for it. These include hypernyms, so the relation is not symmetric.
_ALIASES = """
armchair: chair, arm chair, lounge chair, easy chair, seat
backpack: bag, rucksack, book bag, back pack
bathroom vanity: vanity, bathroom cabinet, sink cabinet
bathtub: tub, bath, bath tub
bed: mattress, bedstead, cot
bench: seat, long seat
bicycle: bike
blackboard: chalkboard, board
blanket: throw, quilt, comforter
books: book, row of books
bookshelf: bookcase, book shelf, shelf, shelving unit, shelves
bottle: flask, water bottle
box: carton, cardboard box, crate, package
bulletin board: notice board, cork board, pinboard
cabinet: cupboard, storage unit
cabinets: cabinet, cupboards
chair: seat
closet: wardrobe, cupboard
clothes: clothing, laundry, garments
clothes dryer: dryer, tumble dryer
clothing: clothes, garment
coffee maker: coffee machine, espresso machine
coffee table: table, low table
computer tower: computer, pc, desktop computer
container: tub, storage box
copier: copy machine, photocopier, printer
couch: sofa, settee, loveseat, sectional
counter: countertop, worktop
cup: mug
curtain: drape, drapes, curtains
desk: table, work desk, workstation, computer desk
dining table: table, dinner table
door: doorway, entrance
doors: door, double doors
dresser: chest of drawers, bureau, drawers
end table: side table, table, small table
file cabinet: filing cabinet, cabinet, drawer unit
jacket: coat
keyboard: keypad, computer keyboard
kitchen cabinet: cabinet, cupboard, kitchen cupboard
kitchen cabinets: cabinets, cupboards, kitchen cabinet
kitchen counter: counter, countertop, worktop
lamp: light, light fixture
laptop: notebook computer, computer
laundry hamper: hamper, laundry basket
microwave: microwave oven
mirror: looking glass
mini fridge: fridge, refrigerator, small fridge
monitor: screen, computer monitor, display, computer screen
nightstand: night stand, bedside table, side table, night table
office chair: chair, desk chair, swivel chair, computer chair, rolling chair
opening: doorway, archway, passage
ottoman: footstool, footrest, pouf
picture: painting, photo, poster, artwork, picture frame, photograph, wall art
pillow: cushion
plant: potted plant, houseplant, pot plant
printer: laser printer, office printer
radiator: heater
recycling bin: bin, recycle bin, recycling can, trash can
refrigerator: fridge, icebox
rug: carpet, mat
shelf: shelves, shelving unit, rack
shoes: sneakers, pair of shoes
shower curtain: curtain, bath curtain
sink: basin, washbasin, wash basin
sofa: couch, settee
sofa chair: armchair, chair, lounge chair
stairs: staircase, steps, stairway
stool: seat, bar stool
storage: cabinet, shelf, cupboard
stove: cooker, range, oven, cooktop
suitcase: luggage, travel case
table: desk
telephone: phone
toilet: commode, loo, lavatory, wc
toilet paper: toilet roll, roll of toilet paper
towel: hand towel, bath towel
trash bin: trash can, bin, garbage bin
trash can: bin, garbage can, trash bin, wastebasket, waste bin, rubbish bin, trashcan, dustbin
tv: television, tv screen, flat screen, telly
tv stand: media console, entertainment center, tv cabinet
wardrobe: closet, armoire
wardrobe closet: wardrobe, closet, armoire
washer dryer: washing machine, washer, dryer
washing machine: washer, laundry machine
whiteboard: white board, board, dry erase board, marker board
window: windowpane, pane
"""
LABEL_ALIASES = {
    label: tuple(names.split(", ")) for label, names in (line.split(": ") for line in _ALIASES.strip().splitlines())
}
