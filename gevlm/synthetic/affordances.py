"""The function of each object category, for descriptions that omit the label."""

_LABELS_BY_AFFORDANCE = """
sit on: chair, office chair, armchair, sofa chair, couch, sofa, stool, bench, ottoman
sleep on: bed
rest your head on: pillow
work at: desk
eat at: table, dining table
throw trash in: trash can, trash bin
keep food cold in: refrigerator, mini fridge
heat food in: microwave, oven, stove
wash your hands in: sink
bathe in: bathtub, shower
dry yourself with: towel
write on: whiteboard, blackboard
keep books on: bookshelf, shelf
keep clothes in: dresser, wardrobe, closet, wardrobe closet
store things in: cabinet, kitchen cabinet, file cabinet, box
light the room with: lamp
look outside through: window
leave the room through: door
see yourself in: mirror
watch movies on: tv
type on: keyboard, laptop
print with: printer, copier
make coffee with: coffee maker
carry things in: backpack, bag, suitcase
drink from: cup, bottle
warm the room with: radiator
"""
AFFORDANCES = {
    label: affordance
    for affordance, labels in (line.split(": ") for line in _LABELS_BY_AFFORDANCE.strip().splitlines())
    for label in labels.split(", ")
}
AFFORDANCE_TEMPLATES = (
    "something to {}",
    "something to {}",
    "somewhere to {}",
    "the thing you {}",
    "a place to {}",
    "what i can {}",
)
