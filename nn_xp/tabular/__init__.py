"""From a table as a user has it to a prediction, with no scikit-learn.

- `sources` opens the containers, and `cells`, `amounts`, `times`, `calendar` and `words` the text.
- `columns` has a class for each kind of column, `inference` chooses among them, and a `schema`
  holds them all and reads a `Table`.
- An `encoding`, with the scaling of `numbers`, turns that into a network's `inputs`.
- A `predictor` of `classes` or `values` is all of this, the `ensemble` and the `spread`, frozen.
  `trees` stores it, `consistency` checks what is read, `loading` opens it, and `export` makes it
  an ONNX model, whose inputs are its `ports`.
"""
