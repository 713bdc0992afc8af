# cv.glmnet's side of genomics.py. The study is raw doubles: time, event, a mask for each fold, then the covariates.
suppressMessages(library(glmnet))
arguments <- commandArgs(trailingOnly = TRUE)
file <- file.path(arguments[1], "study")
data <- matrix(readBin(file, "double", file.size(file) / 8), as.integer(arguments[2]))
folds <- seq_len(as.integer(arguments[3]))
X <- data[, -c(1, 2, 2 + folds)]
y <- survival::Surv(data[, 1], data[, 2])
risks <- array(0, c(nrow(X), length(folds), 2))
for (fold in folds) {
  set.seed(0)
  train <- data[, 2 + fold] == 0
  for (alpha in 0:1) {
    fit <- cv.glmnet(X[train, ], y[train], family = "cox", alpha = alpha)
    risks[, fold, alpha + 1] <- predict(fit, X, s = "lambda.min")
  }
}
writeBin(c(risks), file.path(arguments[1], "risks"))
