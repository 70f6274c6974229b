"""Templates of situations, questions and answers. {0} is the subject of a question and {1} is its location."""


def _split_templates(text: str) -> tuple[str, ...]:
    return tuple(text.split("|"))


SITTING = _split_templates("I am sitting on the {}|I am sitting on a {}|I'm seated on the {}|I am resting on the {}")
STANDING = _split_templates(
    "I am facing the {}|I am standing in front of the {}|I am standing at the {}|I am using the {}"
)
SIDE_PHRASES = {
    "ahead": _split_templates(
        "in front of me|in front of me|ahead of me|directly in front of me|at my 12 o'clock|that I am facing"
    ),
    "left": _split_templates(
        "on my left|to my left|on my left side|to the left of me|on the left|at my 9 o'clock|on my 10 o'clock"
    ),
    "behind": _split_templates(
        "behind me|behind me|directly behind me|at my back|in my 6 o'clock direction|at my 7 o'clock"
    ),
    "right": _split_templates(
        "on my right|to my right|on my right side|to the right of me|on the right|at my 3 o'clock"
    ),
}
WHOLE_SCENE_PHRASES = _split_templates("in the room|in the room|in this room|here|in total|in the scene")
MOVEMENT_ANSWERS = {"ahead": "forward", "left": "left", "behind": "backward", "right": "right"}
DIRECTION_ANSWERS = MOVEMENT_ANSWERS | {"behind": "behind"}

PREPOSITIONS = {
    "next to": _split_templates("next to|next to|beside|by|near|close to|adjacent to"),
    "on": _split_templates("on|on top of|sitting on|placed on"),
    "under": _split_templates("under|below|beneath|underneath"),
    "above": _split_templates("above|over|hanging above"),
    "left of": _split_templates("to the left of|to the left of|left of|on the left side of|on the left of"),
    "right of": _split_templates("to the right of|to the right of|right of|on the right side of|on the right of"),
    "in front of": _split_templates("in front of"),
    "behind": _split_templates("behind"),
}
INVERSE_RELATIONS = {"next to": "next to", "on": "under", "above": "under", "under": "above"}
INVERSE_RELATIONS |= {"left of": "right of", "right of": "left of", "in front of": "behind", "behind": "in front of"}

WHAT_IS_ON = _split_templates(
    "what is on {0}?|what is on {0}?|what is on top of {0}?|what's on {0}?|what sits on {0}?|what does {0} have on it?"
    "|what is placed on top of {0}?|what can be found on {0}?"
)
WHAT_IS_RELATED_TO = _split_templates(
    "what is {1} {0}?|what is {1} {0}?|what is {1} {0}?|what is located {1} {0}?|what object is {1} {0}?"
    "|what sits {1} {0}?|what can be seen {1} {0}?|what piece of furniture is {1} {0}?|{1} {0} is what?"
    "|which object is {1} {0}?|what type of item is {1} {0}?"
)
IS_RELATED_TO_WHAT = _split_templates(
    "what is {0} {1}?|{0} is {1} what?|{0} is {1} what object?|what is {0} located {1}?"
)
HOW_MANY = _split_templates(
    "how many {0} are {1}?|how many {0} are {1}?|how many {0} are there {1}?|how many {0} are there {1}?"
    "|how many {0} can be seen {1}?|what is the number of {0} {1}?|how many {0} {1}?"
)
ODD_OR_EVEN = _split_templates("is the number of {0} {1} odd or even?|is the amount of {0} {1} odd or even?")
IS_THERE = _split_templates("is there {0} {1}?|is there {0} {1}?|can I find {0} {1}?|do I have {0} {1}?")
ARE_THERE = _split_templates("are there any {0} {1}?|are there {0} {1}?")
WHAT_COLOR = _split_templates(
    "what color is {0}?|what color is {0}?|what is the color of {0}?|what colour is {0}?|{0} is what color?"
)
WHAT_SHAPE = _split_templates("what shape is {0}?|what is the shape of {0}?|what shape does {0} have?")
UNANSWERABLE = _split_templates(
    "is {0} open or closed?|is {0} open?|is {0} on or off?|is {0} clean or dirty?|is {0} messy or tidy?|is {0} empty?"
    "|what is {0} made of?|what brand is {0}?|what is written on {0}?|who owns {0}?|how old is {0}?"
)
WHERE = _split_templates(
    "where is {0}?|where is {0}?|where is {0} located?|where can {0} be found?|where is {0} placed?"
)
WHAT_ON_SIDE = _split_templates(
    "what is {0}?|what is {0}?|what object is {0}?|what is the first object {0}?|what is the closest thing {0}?"
    "|which object is {0}?|what can I see {0}?|what furniture is {0}?"
)
WHICH_WAY = _split_templates(
    "which direction should I go if I want to {0}?|which direction should I go to {0}?|which way do I turn to {0}?"
    "|if I want to {0}, which direction should I move?|I need to {0}, which way should I go?|where do I go to {0}?"
    "|what direction should I walk to {0}?"
)
WHICH_SIDE = _split_templates("which direction is {0}?|in which direction is {0} from me?|on which side of me is {0}?")
LEFT_OR_RIGHT = _split_templates(
    "is {0} to my left or right?|is {0} on my right or my left?|is {0} on the left or right of me?"
)
IS_ON_SIDE = _split_templates("is {0} {1}?")
CAN_I_SEE = _split_templates(
    "can I see {0}?|can I see {0} from where I am?|can I see {0} without turning around?|am I able to see {0}?"
    "|can I see {0} without turning my head?|am I facing {0}?"
)
CAN_I_REACH = _split_templates(
    "can I reach {0} without moving?|can I reach {0} from where I am?|can I touch {0}?|is {0} close to me?"
)
GENERIC_GOALS = _split_templates("reach {0}|use {0}|get to {0}|access {0}|open {0}|look at {0}")
GOALS_BY_LABEL = {
    "door": _split_templates("leave the room|exit the room|go outside|leave"),
    "window": _split_templates("look outside|get some fresh air"),
    "sink": _split_templates("wash my hands|wash the dishes|brush my teeth"),
    "trash can": _split_templates("throw something away|throw away trash|toss some garbage"),
    "bed": _split_templates("sleep|take a nap|lie down"),
    "couch": _split_templates("sit down and relax|sit on something comfortable"),
    "refrigerator": _split_templates("get a cold drink|grab some food"),
    "microwave": _split_templates("heat up my food|warm my lunch"),
    "stove": _split_templates("cook|boil some water"),
    "toilet": _split_templates("relieve myself|pee"),
    "bathtub": _split_templates("take a bath|take a shower"),
    "tv": _split_templates("watch a show|watch a movie"),
    "whiteboard": _split_templates("write something|draw a diagram"),
    "bookshelf": _split_templates("get a book|find something to read"),
    "printer": _split_templates("print a document"),
    "copier": _split_templates("make copies"),
    "mirror": _split_templates("see myself|check my hair"),
    "lamp": _split_templates("turn on the light"),
    "towel": _split_templates("dry my hands"),
}
