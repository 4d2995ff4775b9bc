"""A skorch classifier with a bottleneck, and a grid search over β."""

from typing import Any

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from skorch import NeuralNetClassifier
from torch import Tensor, nn

import mireg


class Digits(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        mireg.attach(self)


class VariationalClassifier(NeuralNetClassifier):
    """The stock criterion stays in place, because skorch goes by its type. The validation loss has no penalty."""

    def __init__(self, *args: Any, beta: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.beta = beta

    def initialize_criterion(self) -> "VariationalClassifier":
        self.information_ = mireg.InformationPenalty(None, self.module_, self.beta)
        return super().initialize_criterion()

    def get_loss(self, y_pred: Tensor, y_true: Tensor, X: Any = None, training: bool = False) -> Tensor:
        loss = super().get_loss(y_pred, y_true, X, training)
        return loss + self.information_.penalty(y_pred, task_loss=loss) if training else loss


torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x = x.astype("float32") / 16
net = VariationalClassifier(
    Digits,
    criterion=nn.CrossEntropyLoss,
    predict_nonlinearity=nn.Softmax(-1),  # With two criteria, skorch no longer infers it.
    optimizer=torch.optim.Adam,
    train_split=None,
    verbose=0,
)
search = GridSearchCV(net, {"beta": [1e-4, 1e-2, 0.3]}, scoring="neg_log_loss", cv=2).fit(x, y)
print(f"Best β: {search.best_params_['beta']:g}, with an NLL of {-search.best_score_:.3f}")
