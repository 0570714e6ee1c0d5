"""How far a new observation may lie from the prediction. All is in the targets' scaled units."""
