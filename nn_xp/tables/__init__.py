"""From a table as a user has it to a prediction. Predicting needs no scikit-learn.

sources     the containers: frames, arrays, sparse matrices, dicts
cells, amounts, times, words    what a cell says
columns     a class for each kind of column, and `settling` chooses among them
schema      all the columns, which read a `Table`
encoding    how a `Table` becomes a network's `inputs`
line, spread    the parts of a model beside its networks
predictor   all of it, frozen, and `trees` stores that
"""
