"""English words whose meaning is unchanged when a scene is mirrored. Object names are not included."""

_WORDS = """
a an the this that these those it its itself they them their there here one ones i me my we us our you your s t m re ll
is are was were be been being am has have had do does doesn don isn aren can could should would will want need please
and or but not no nor yes if when while where which what who whose how why as than then so also too very just only both
all any each every either neither other another same different some few several many much more most less least none
of to from in into on onto at by with without for off out up down over under above below beneath underneath atop upon
inside outside within near nearby next beside besides adjacent alongside along against among between around across
opposite behind before after beyond past toward towards through away apart together alone lone single own rest
front back rear ahead forward backward straight far farther farthest further furthest distant close direct immediate
top bottom upper lower middle center centre central side end edge corner row column line group pair set stack pile
hand way direction part half piece object item thing room area space spot place position ground level height
first second third fourth fifth last two three four five six seven eight nine ten zero number amount total odd even
big bigger biggest large small little tiny tall short long wide narrow skinny thin thick high low deep flat huge medium
round square rectangular circular oval cylindrical shape size light dark bright pale empty full open shut clean dirty
color colour black white gray grey brown red green blue yellow orange purple pink tan beige silver gold cream
wood wooden metal plastic glass leather fabric cardboard steel soft hard old new
find choose select pick show look see go get take bring fetch grab put move turn walk enter come leave reach use
face stand sit sitting seat lie lying hang hold support mount attach locate situate arrange surround flank tuck push
pull lean touch contain cover belong count point keep
"""
MIRROR_INVARIANT_WORDS = frozenset(_WORDS.split())
