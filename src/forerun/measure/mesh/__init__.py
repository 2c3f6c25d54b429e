"""The quality and speed of attention speculation, for many settings from one prefill.

Quality is that of the text's next tokens against exact attention. Facts are planted where no guess sees them,
and one is found if greedy decoding would give it, with the rows of question and answer speculative.

Speed is that of the backend's step, at the smallest window. The prediction gives a layer the time guess +
max(exact, rest) on a hit, and the sum of the three on a miss, from its hit rate and its ops' times on a
device that runs alone. The share of the gain is (measured - 1) / (predicted - 1), where over 2% is predicted.
"Side by side" takes the ops' times in the mesh instead: its distance from the prediction is what sharing the
machine costs, and from the measurement what the link costs. The projection assumes that the devices share no
memory bus.
"""
