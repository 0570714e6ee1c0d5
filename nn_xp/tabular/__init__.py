"""From a table as a user has it to a prediction, with no scikit-learn.

- `parsing/` reads the columns as numbers and terms, and `encoders/` make inputs of them.
- `fit` reads from top to bottom. It takes a `classification` or a `regression`, finds `groups`,
  makes `folds`, and leaves the `training` to one of the `recipes/`, beside a `linear_skip`.
  A `warm_start` first makes room for new levels.
- The result is a frozen `predictor`, of classes or of `values` with their `intervals/`. `storage`
  and `loading` keep it, and `export/` makes it an ONNX model.
- `monotonic` constraints, `explanations/` and the `report/` are for whoever reviews a model.
"""
