"""The studies, by name."""

from magellax.experiments.studies import ingredients, introspection, mastery, reasoning, scaling, suite
from magellax.experiments.studies.paper import adaptation, adapters, curricula, domains, estimation, generalization
from magellax.experiments.studies.prompts import study as prompts
from magellax.experiments.studies.regulation import calibration, retention, self_regulation
from magellax.experiments.studies.study import Study
from magellax.experiments.suggestions import suggest

STUDIES: dict[str, Study] = {
    "suite": suite.STUDY,
    "estimation": estimation.STUDY,
    "domains": domains.STUDY,
    "curricula": curricula.STUDY,
    "generalization": generalization.STUDY,
    "adaptation": adaptation.STUDY,
    "adapters": adapters.STUDY,
    "mastery": mastery.STUDY,
    "ingredients": ingredients.STUDY,
    "reasoning": reasoning.STUDY,
    "prompts": prompts.STUDY,
    "scaling": scaling.STUDY,
    "calibration": calibration.STUDY,
    "self-regulation": self_regulation.STUDY,
    "retention": retention.STUDY,
    "introspection": introspection.STUDY,
}


def find_study(name: str) -> Study:
    if name not in STUDIES:
        raise ValueError(f"unknown study {name!r}; {suggest(name, STUDIES)}")
    return STUDIES[name]
