"""The text that benchmarks use as a prompt."""

from itertools import cycle, islice

from forerun.load import Tokenizer

PASSAGE = """\
The ferry across the estuary had run on the same timetable for forty years, and for all that time the \
timetable had been wrong. It promised a crossing every hour, but the river paid no attention to clocks. At \
low water a bank of sand rose in the middle of the channel, and the boat had to go a mile upstream to get \
round it. At high water it went straight across and arrived so early that the passengers stood about on the \
quay, waiting for a bus that had not yet left town.

When Ines took over the office, she began to write down what really happened. Each evening she copied the \
times of departure and arrival into a green notebook, along with the wind, the height of the tide and the \
number of cars on deck. She had no plan for these figures. She simply disliked apologising for the same \
delay every day as though it were a surprise.

By the end of the first winter she could see that the cars made no difference at all. A full boat was no \
slower than an empty one, because nearly all the effort went into pushing the hull through the water. The \
wind mattered only when it blew from the west. Everything else was the tide, and the tide was printed a year \
in advance in a booklet that anyone could buy at the chandler's shop.

She drew up a new timetable in which no two days were alike, and took it to the harbour committee. The \
chairman said that nobody would be able to remember it. Ines answered that nobody needed to remember the \
old one either, since it was of no use to them. The treasurer asked what it would cost, and on hearing that \
it would cost one sheet of paper a week, he seconded the motion. They agreed to try it until the autumn.

The first to notice was the baker, whose van had crossed every morning with bread for the villages on the \
far shore. He found that he could sleep half an hour longer on three days out of seven. Then the school \
moved its swimming lessons, and the doctor her rounds. The bus company held out the longest, but in August \
a driver was seen pinning the weekly sheet above his windscreen, and after that the bus was always there.

One thing still puzzled her. About twice a month the boat came in ten minutes sooner than her figures \
allowed, always with the same pilot at the wheel. She asked him about it, and he looked uncomfortable. There \
was a gap in the sandbank, he said, which opened after heavy rain and closed again within a few days. He \
could not be sure of it, so he would steer for it slowly, watching the colour of the water. If it was there, \
he went through. If it was not, he turned upstream as usual and had lost almost nothing by looking.

"""


def passage_tokens(tokenizer: Tokenizer, count: int) -> list[int]:
    """The first `count` tokens of the passage, which starts over if it is too short."""
    return list(islice(cycle(tokenizer.encode(PASSAGE)), count))
