"""Answer each line of JSON with a saved estimator's prediction. It needs no extra.

echo '{"age": 50, "sex": "f"}' | python serve.py model.safetensors
"""

import json
import sys

import nn_xp as nn

predictor = nn.load_predictor(sys.argv[1])
for line in sys.stdin:
    print(json.dumps(predictor.predict(json.loads(line)).tolist()), flush=True)
