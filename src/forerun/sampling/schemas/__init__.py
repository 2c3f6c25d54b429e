"""JSON Schemas: reading them, easing them, and writing grammars for their values.

A strict schema is enforced in full, or refused with the keyword at fault. Any other is eased: that keyword is
left out in that one place. `oneOf` is kept if a type, a constant or a required property tells its
alternatives apart, and otherwise becomes `anyOf`. `uniqueItems` is kept for an `enum` of at most 56 scalars,
and a look-ahead only right after a leading `^`. A backreference becomes any text. A schema that no value fits
is refused as a response's, and as a tool's that is not strict it takes any object.

In an object whose members come in any order, the first 64 properties cannot repeat. If more than 64 are
required, those after the 48th are only counted, and a strict schema holds them to its order instead. A
bounded number may have an exponent of up to 30 either way, unless it has `multipleOf`.

Towards the limit of 2,000 at one place, each property of each alternative counts as one, and an alternative
that is an object as 4 more, or 12 if it allows unlisted properties. A response schema may be wider where its
order rules alternatives out early.
"""
