"""A HealthChain service that loads the Bundle and runs one XGBoost model. It runs in an environment of its own.

The model is fitted to noise: only its cost matters. It applies no chart rule, explains nothing and records nothing.
"""

import sys

import numpy as np
import uvicorn
import xgboost
from healthchain.fhir import get_resources, load_bundle, prefetch_to_bundle
from healthchain.gateway import CDSHooksService, HealthChainAPI
from healthchain.models import CDSRequest, CDSResponse

CODES = ("4548-4", "8867-4", "8480-6", "29463-7", "8302-2", "2093-3")

random = np.random.default_rng(0)
noise = xgboost.DMatrix(random.normal(size=(500, len(CODES) + 2)), random.integers(2, size=500))
model = xgboost.train({"objective": "binary:logistic", "max_depth": 2, "nthread": 1}, noise, 100)
hooks = CDSHooksService()


@hooks.hook("patient-view", id="dka-risk")
def predict_risk(request: CDSRequest) -> CDSResponse:
    bundle = load_bundle({"resourceType": "Bundle", **prefetch_to_bundle(request.prefetch)}, version="R4B")
    resources = [entry.resource for entry in bundle.entry]
    values = {
        resource.code.coding[0].code: float(resource.valueQuantity.value)
        for resource in resources
        if resource.get_resource_type() == "Observation" and resource.code.coding and resource.valueQuantity
    }
    counts = [len(get_resources(bundle, name)) for name in ("Encounter", "Condition")]
    (probability,) = model.inplace_predict(np.array([[*(values.get(code, np.nan) for code in CODES), *counts]]))
    summary = f"Risk {probability:.0%} from {len(resources)} resources"
    return CDSResponse(cards=[{"summary": summary, "indicator": "info", "source": {"label": "HealthChain"}}])


app = HealthChainAPI(enable_events=False)
app.register_service(hooks, path="/cds")
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
